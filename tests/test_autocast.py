"""`torch.autocast` is honoured with the policy of the step's device, and ZeRO works under it."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.dialects.dist.collectives import AllGatherOp, AllReduceOp, ReduceScatterOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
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
        assert (
            weight.full_tensor().cpu() - eager.state_dict()[name]
        ).norm() <= 4 * EPS * change.norm(), name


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
    assert mesh.has("tp") or collectives(step, AllReduceOp) == [
        "f32"
    ]  # of the fused weight's halves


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
        actual = shardir.parallelize(
            model, rows(), Mesh(dp=1), optimizer=optimizer(model), loss=loss
        )(rows())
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

    plain, cast = (
        compiled(lambda m, x: m(x).sum()),
        compiled(lambda m, x: under_autocast(m, x).float().sum()),
    )
    gathered = [
        value
        for op in body_ops(cast.module)
        if isinstance(op, AllGatherOp)
        for value in op.operands
    ]
    assert {tensor_of(value).dtype for value in gathered} == {"bf16"} and len(gathered) > layers
    assert estimate(cast.module).peak_bytes <= estimate(plain.module).peak_bytes
