"""What `distribute` does around a call, on the GPU: a rank's own rows, and `precision` op by op."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from tests import test_migrating, test_op_by_op_options
from tests.emulation import is_emulated
from tests.launcher import on_ranks
from tests.loops import batch
from tests.parity import assert_close, seeded

pytestmark = pytest.mark.gpu


def test_precision_op_by_op(device):
    x = batch(0)[0]
    model = shardir.distribute(
        seeded(test_op_by_op_options.Net), Mesh(dp=2), precision="bf16", device=device
    )
    eager = seeded(test_op_by_op_options.Net).to(device, torch.bfloat16)
    actual = test_op_by_op_options.gradients(model, lambda model: model(x))
    expected = test_op_by_op_options.gradients(
        eager, lambda model: model(x.to(device, torch.bfloat16))
    )
    assert_close(actual, expected, rtol=0.01, atol=0.01)


def loop_for_ddp(rank, device):
    for counts in ([4, 4], [3, 5]):
        make_model = lambda: test_migrating.Net(nn.BatchNorm1d)  # noqa: E731
        test_migrating.trains_as_one_device(rank, Mesh(dp=2), counts, make_model, device)


def test_a_loop_for_ddp(device):
    if device == "cuda" and not is_emulated() and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on_ranks(loop_for_ddp, device)
