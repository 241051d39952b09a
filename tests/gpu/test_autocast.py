"""`torch.autocast` has the policy of each tensor's device."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardir
from shardir import Mesh
from shardir.frontend.traced_step import trace_step
from shardir.options.definitions import Options
from tests.parity import Eager, assert_close, seeded, sgd
from tests.test_autocast import BF16, F32, rows

pytestmark = pytest.mark.gpu


class Squared(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=F32)
    def forward(ctx, x):
        return x @ x


def results(wide):
    """Of ops with each of CUDA's policies, of ops that only the CPU casts for, and of ops that call others."""
    low = wide @ wide
    yield from (
        low,
        functional.linear(low, wide, wide.sum(0)),
        torch.einsum("ij,jk", wide, low),
        torch.cat([low, low]),
    )
    yield from (
        low.exp(),
        low**2,
        functional.layer_norm(low, (4,)),
        low.softmax(-1),
        low.softmax(-1, dtype=BF16),
    )
    yield from (
        low.sum(),
        low.cumsum(0),
        low.norm(),
        torch.addcmul(low, low, wide),
        torch.addcmul(low, low, low),
    )
    yield from (
        low.trace(),
        functional.pad(low, (1, 1), "reflect"),
        wide.double() @ wide.double(),
        Squared.apply(low),
    )
    yield from (
        functional.cross_entropy(low, low.argmax(0)),
        functional.mse_loss(low, low),
        low.argmax(0).sum(),
    )
    with torch.autocast(wide.device.type, enabled=False):
        yield from (wide @ wide, low.softmax(-1))
        with torch.autocast("cuda", torch.float16):
            yield wide @ wide
    with torch.autocast(wide.device.type):
        yield wide @ wide


@pytest.mark.parametrize("outer", ["cuda", "cpu"])
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_trace_has_the_dtypes_of_eager_pytorch(device, outer):
    def loss(_, x):
        return [*results(x), *results(x.cpu())]

    x = torch.ones(4, 4, device=device)
    with torch.autocast(outer, BF16):
        traced = trace_step(nn.Identity(), x, Options(), None, loss, device=x.device)
        assert [value.meta.dtype for value in traced.trace.outputs] == [
            result.dtype for result in loss(None, x)
        ]


class Checkpointed(nn.Module):
    """It adds nothing to a product, so no fusion moves a rounding, and results agree as closely as in fp32."""

    def __init__(self, reentrant):
        super().__init__()
        self.up, self.norm, self.down = (
            nn.Linear(8, 16, bias=False),
            nn.LayerNorm(16),
            nn.Linear(16, 8, bias=False),
        )
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.block, self.up(x), use_reentrant=self.reentrant).square().mean()

    def block(self, hidden):
        return self.down(self.norm(hidden)).softmax(-1)

    def with_cudas_casts(self, x):
        hidden = self.norm(functional.linear(x.to(BF16), self.up.weight.to(BF16)).float())
        return (
            functional.linear(hidden.to(BF16), self.down.weight.to(BF16))
            .float()
            .softmax(-1)
            .square()
            .mean()
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cuda_step_follows_autocast_through_checkpoints_and_new_shapes(reentrant):
    model, eager = (seeded(lambda: Checkpointed(reentrant)) for _ in range(2))
    step, reference = (
        shardir.parallelize(model, rows(), Mesh(dp=1), optimizer=sgd(model)),
        Eager(eager, sgd(eager)),
    )
    with torch.autocast("cpu"):
        loss = step(rows())
    assert_close(loss, reference(rows()), rtol=1e-5, atol=0)
    reference.loss = Checkpointed.with_cudas_casts
    for count in (8, 6, 5):
        eager.load_state_dict(
            step.full_state_dict()
        )  # or a last digit could round a weight to another bf16 number
        with torch.autocast("cuda", BF16):
            loss = step(rows(count))
        assert_close(loss, reference(rows(count)), rtol=1e-5, atol=0)
        assert_close(dict(step.full_state_dict()), dict(eager.state_dict()), rtol=1e-5, atol=1e-6)
    assert step.compiles == 3
