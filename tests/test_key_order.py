"""Batches that have the same keys in another order."""

import pytest
import torch
from torch import nn

from shardir import Mesh
from tests.parity import assert_same_steps, eager_step, parallel_step

pytestmark = pytest.mark.filterwarnings("error::shardir.ShardirWarning")


def model():
    return nn.Linear(3, 3)


def batch(keys="xy"):
    tensors = {"x": torch.randn(4, 3), "y": torch.randn(4, 3)}
    return {key: tensors[key] for key in keys}


def by_name(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def by_position(model, batch):
    inputs, targets = batch.values()
    return (model(inputs) - targets).square().mean()


@pytest.mark.parametrize(("loss", "programs"), [(by_name, 1), (by_position, 2)])
def test_the_order_matters_only_to_code_that_reads_it(loss, programs):
    step, eager = parallel_step(model, batch, Mesh(dp=2), loss=loss), eager_step(model, loss=loss)
    for keys in ("yx", "xy", "yx"):
        assert_same_steps(step, eager, lambda keys=keys: batch(keys))
    assert step.compiles == programs
