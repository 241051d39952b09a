"""PyTorch's own operator samples on the device, forward and backward, beside eager PyTorch on that device."""

import random
import warnings
from itertools import islice

import pytest
import torch
from torch import nn

import shardir
from tests.gpu.declared_types import checking_results
from tests.parity import Eager, assert_close, sgd

pytestmark = pytest.mark.gpu

DIFFER_BY_DEVICE = [
    "logsigmoid",
    "multilabel_soft_margin_loss",
    "embedding_bag",
    "batch_norm",
    "layer_norm",
]
"""Their auxiliary results have other shapes or dtypes on CUDA."""
TOLERANCES = {torch.float32: {}, torch.bfloat16: {"rtol": 4e-2, "atol": 4e-2}}


class Op(nn.Module):
    """A call whose differentiable tensors are parameters, and whose loss is the mean size of its results."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.trained = nn.ParameterList(x.detach().clone() for x in call.tensors if x.requires_grad)
        self.is_trained = [x.requires_grad for x in call.tensors]

    def forward(self, start, *fixed):
        trained, fixed = iter(self.trained), iter(fixed)
        results = self.call(
            *(next(trained if is_trained else fixed).clone() for is_trained in self.is_trained)
        )
        return sum(
            (x.abs().float().sum() / max(x.numel(), 1) for x in results if x.requires_grad), start
        )


def calls_of(op, dtype, count=2):
    """Returns some of the op's samples that can be trained."""
    from tests.rules.sweep import (  # importing op_db takes seconds, which other tests should not pay
        Call,
        unfit,
    )

    if not op.supports_autograd or dtype not in op.supported_backward_dtypes(
        "cpu"
    ) & op.supported_dtypes("cuda"):
        return []
    torch.manual_seed(0)
    samples = list(islice(op.sample_inputs("cpu", dtype, requires_grad=True), 30))
    calls = [Call(op, sample) for sample in samples[:: -max(len(samples) // count, 1)][:count]]
    return [
        call for call in calls if any(x.requires_grad for x in call.tensors) and not unfit(call)
    ]


def batch_of(call, device):
    fixed = (x.to(device) for x in call.tensors if not x.requires_grad)
    return torch.zeros((), device=device), *fixed


def eager_step(call, device):
    """Returns the trained model and the loss. A random op runs on the CPU, as `rng="exact"` does."""
    model = Op(call).to(device)
    torch.manual_seed(0)
    before = None if device == "cpu" else torch.cuda.get_rng_state()
    loss = Eager(model, sgd(model))(batch_of(call, device))
    if before is not None and not torch.equal(before, torch.cuda.get_rng_state()):
        return eager_step(call, "cpu")
    return model, loss


def check(call, dtype, device):
    """Returns whether the call could be compared."""
    batch = batch_of(call, device)
    model = Op(call).to(device)
    try:
        reference, expected = eager_step(call, device)
        with checking_results():
            options = {"optimizer": sgd(model), "plan": {}, "rng": "exact", "device": device}
            step = shardir.parallelize(model, batch, shardir.Mesh(x=1), **options)
    except (shardir.ShardirError, RuntimeError):  # `tests.rules.sweep` judges what can be traced
        return False
    if not all(x.isfinite().all() for x in (expected, *reference.parameters())):
        return False
    torch.manual_seed(0)
    assert_close(step(batch), expected, call.op.full_name, **TOLERANCES[dtype])
    for name, weight in step.full_state_dict().items():
        expected = reference.get_parameter(name).detach()
        assert_close(weight.to(expected.dtype), expected, call.op.full_name, **TOLERANCES[dtype])
    return True


def compared(op, device):
    with warnings.catch_warnings(action="ignore"):
        return sum(
            check(call, dtype, device) for dtype in TOLERANCES for call in calls_of(op, dtype)
        )


@pytest.fixture
def ops():
    from tests.rules.sweep import OPS

    return OPS


@pytest.mark.parametrize("name", DIFFER_BY_DEVICE)
def test_ops_whose_results_differ_by_device(name, ops, device):
    assert compared(ops[f"nn.functional.{name}"], device)


def test_a_seeded_sample_of_ops(ops, device):
    assert (
        sum(compared(ops[name], device) for name in random.Random(0).sample(sorted(ops), 15)) >= 10
    )


@pytest.mark.slow
@pytest.mark.parametrize("first", range(20))
def test_all_ops(first, ops, device):
    assert sum(compared(ops[name], device) for name in sorted(ops)[first::20]) >= 10
