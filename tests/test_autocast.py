"""`torch.autocast` is honoured with the policy of the step's device, and ZeRO works under it."""

import threading

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from shardir.api import model as source
from shardir.dialects.dist.collectives import AllGatherOp, AllReduceOp, ReduceScatterOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
from shardir.frontend.traced_step import trace_step
from shardir.frontend.tracing.autocast import autocasting_for
from shardir.options import Options
from shardir.passes.cost import estimate
from tests.parity import Eager, assert_close, seeded, sgd

BF16, F32 = torch.bfloat16, torch.float32
EPS = torch.finfo(BF16).eps


class Net(nn.Module):
    """It has a fused weight, a transposed one, one that is used twice, and a part in fp32."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8)
        self.fused, self.head = nn.Parameter(torch.randn(16, 8) / 4), nn.Linear(8, 8)

    def forward(self, x):
        for _ in range(2):
            x = self.down(self.norm(self.up(x)).softmax(-1) * 8)
        x = x @ self.fused[:8].T + x @ self.fused[8:].T
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float()).square().mean()


def rows(count=8):
    return seeded(lambda: torch.randn(count, 8), count)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


def assert_same_changes(model, eager, start):
    for name, weight in model.state_dict().items():
        change = eager.state_dict()[name] - start[name]
        assert (weight.full_tensor().cpu() - eager.state_dict()[name]).norm() <= 4 * EPS * change.norm(), name


def collectives(step, kind):
    """The dtypes of the tensors with dims that one kind of collective sends."""
    ops = [op for op in body_ops(step.program.module) if isinstance(op, kind)]
    return [tensor_of(value).dtype for op in ops for value in op.operands if tensor_of(value).shape]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=2), {"zero": 1, "microbatches": 2}),
        (Mesh(dp=2, tp=2), {"zero": 3, "plan": {"up": "colwise", "down": "rowwise"}}),
        (Mesh(dp=2, pp=2), {"zero": 3, "microbatches": 2, "stages": ["head"], "recompute": ["up"]}),
    ],
)
def test_zero_under_autocast(mesh, options):
    model, eager = seeded(Net), seeded(Net)
    with torch.autocast("cpu"):
        step = shardir.parallelize(model, rows(), mesh, optimizer=sgd(model), **options)
        loss = step(rows())
    assert_close(loss, Eager(eager, sgd(eager), under_autocast)(rows()), rtol=4 * EPS)
    assert_same_changes(model, eager, seeded(Net).state_dict())
    assert set(collectives(step, ReduceScatterOp)) == {"f32"}
    assert mesh.has("tp") or collectives(step, AllReduceOp) == ["f32"]  # of the fused weight's halves


def test_an_own_loop_runs_again_under_the_autocast_of_its_call():
    model, eager = shardir.distribute(seeded(Net), Mesh(dp=2), zero=3), seeded(Net)
    for each in (model, eager):
        loss = under_autocast(each, rows())
        loss.backward(retain_graph=True)
        loss.backward()
        sgd(each).step()
    assert_same_changes(model, eager, seeded(Net).state_dict())


def test_the_backward_pass_runs_without_autocast():
    """Nor does the update. Both have products in fp32, which autocast would round."""

    def loss(model, x):
        with torch.autocast("cpu", enabled=False):
            table = torch.arange(64.0).view(8, 8).sin()
            return (model(x) @ (table @ table)).square().mean()

    def optimizer(model):
        return torch.optim.Adafactor(model.parameters())

    model, eager = (seeded(lambda: nn.Linear(8, 8)) for _ in range(2))
    with torch.autocast("cpu"):
        actual = shardir.parallelize(model, rows(), Mesh(dp=1), optimizer=optimizer(model), loss=loss)(rows())
    assert_close(actual, Eager(eager, optimizer(eager), loss)(rows()))
    assert_close(model.weight.full_tensor(), eager.weight, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("microbatches", [None, 2])
def test_zero_3_gathers_casts_and_keeps_few_of_them(microbatches):
    layers, width = 12, 64

    def compiled(loss):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        options = {"optimizer": sgd(model), "loss": loss, "zero": 3, "microbatches": microbatches}
        program = shardir.export(model, torch.ones(16, width), Mesh(dp=8), **options)
        shardir.PassManager.parse("auto-parallel").run(program)
        return program

    plain, cast = compiled(lambda m, x: m(x).sum()), compiled(lambda m, x: under_autocast(m, x).float().sum())
    gathered = [value for op in body_ops(cast.module) if isinstance(op, AllGatherOp) for value in op.operands]
    assert {tensor_of(value).dtype for value in gathered} == {"bf16"} and len(gathered) > layers
    assert estimate(cast.module).peak_bytes <= estimate(plain.module).peak_bytes


@pytest.fixture
def cuda(monkeypatch):
    """`torch.autocast("cuda")` turns on, and traces take the step's device for CUDA."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    original = source.SourceModel.__init__
    monkeypatch.setattr(source.SourceModel, "__init__", lambda *args: original(*args[:-1], "cuda"))


class Squared(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=F32)
    def forward(ctx, x):
        return x @ x


def results(wide):
    """Of ops with each of CUDA's policies, of ops that only the CPU casts for, and of ops that call others."""
    low = wide @ wide
    yield from (low, functional.linear(low, wide, wide.sum(0)), torch.einsum("ij,jk", wide, low), torch.cat([low, low]))
    yield from (low.exp(), low**2, functional.layer_norm(low, (4,)), low.softmax(-1), low.softmax(-1, dtype=BF16))
    yield from (low.sum(), low.cumsum(0), low.norm(), torch.addcmul(low, low, wide), torch.addcmul(low, low, low))
    yield from (low.trace(), functional.pad(low, (1, 1), "reflect"), wide.double() @ wide.double(), Squared.apply(low))
    yield from (functional.cross_entropy(low, low.argmax(0)), functional.mse_loss(low, low), low.argmax(0).sum())
    with torch.autocast(wide.device.type, enabled=False):
        yield from (wide @ wide, low.softmax(-1))
        with torch.autocast("cuda", torch.float16):
            yield wide @ wide
    with torch.autocast(wide.device.type):
        yield wide @ wide


def traced_dtypes(device_type):
    def loss(_, x):
        return list(results(x))

    traced = trace_step(nn.Identity(), torch.ones(4, 4), Options(), None, loss, device_type=device_type)
    return [value.meta.dtype for value in traced.trace.outputs]


@pytest.mark.parametrize("outer", [("cuda", BF16), ("cpu", BF16)])
def test_a_cuda_trace_has_the_dtypes_of_cuda_tensors(cuda, outer):
    with torch.autocast(*outer):
        with FakeTensorMode():
            expected = [result.dtype for result in results(torch.empty(4, 4, device="cuda"))]
        assert traced_dtypes("cuda") == expected
    assert not torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == BF16


def test_a_cpu_trace_ignores_cuda_autocast(cuda):
    with torch.autocast("cuda", BF16):
        assert traced_dtypes("cpu") == [result.dtype for result in results(torch.ones(4, 4))]


def test_other_threads_keep_the_cpus_policy(cuda):
    def run():
        with torch.autocast("cpu"):
            low = torch.ones(4, 4) @ torch.ones(4, 4)
            found.append((low.dtype, low.softmax(-1).dtype, low.trace().dtype, torch.is_autocast_enabled("cuda")))

    found = []
    with autocasting_for("cuda"):
        (thread := threading.Thread(target=run)).start()
        thread.join()
    run()
    assert found == [(BF16, BF16, F32, False)] * 2


class Checkpointed(nn.Module):
    """It adds nothing to a product, so no fusion moves a rounding, and results agree as closely as in fp32."""

    def __init__(self, reentrant):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16, bias=False), nn.LayerNorm(16), nn.Linear(16, 8, bias=False)
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.block, self.up(x), use_reentrant=self.reentrant).square().mean()

    def block(self, hidden):
        return self.down(self.norm(hidden)).softmax(-1)

    def with_cudas_casts(self, x):
        hidden = self.norm(functional.linear(x.to(BF16), self.up.weight.to(BF16)).float())
        return functional.linear(hidden.to(BF16), self.down.weight.to(BF16)).float().softmax(-1).square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cuda_step_follows_autocast_through_checkpoints_and_new_shapes(cuda, reentrant):
    model, eager = (seeded(lambda: Checkpointed(reentrant)) for _ in range(2))
    step, reference = shardir.parallelize(model, rows(), Mesh(dp=1), optimizer=sgd(model)), Eager(eager, sgd(eager))
    with torch.autocast("cpu"):
        loss = step(rows())
    assert_close(loss, reference(rows()), rtol=1e-5, atol=0)
    reference.loss = Checkpointed.with_cudas_casts
    for count in (8, 6, 5):
        eager.load_state_dict(step.full_state_dict())  # or a last digit could round a weight to another bf16 number
        with torch.autocast("cuda", BF16):
            loss = step(rows(count))
        assert_close(loss, reference(rows(count)), rtol=1e-5, atol=0)
        assert_close(dict(step.full_state_dict()), dict(eager.state_dict()), rtol=1e-5, atol=1e-6)
    assert step.compiles == 3
