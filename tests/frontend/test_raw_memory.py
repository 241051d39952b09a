"""Code that reaches a tensor's memory past the dispatcher gets the right values during a trace, or is refused."""

import copy
import ctypes
import operator
import pickle
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.parity import Eager, assert_same_steps, seeded, sgd


class Scaled(nn.Module):
    def __init__(self, read, size=4):
        super().__init__()
        self.layer, self.read = nn.Linear(4, 4), read
        self.counts = torch.full((size,), 2 / size)
        self.array = np.ones(4, np.float32)

    def forward(self, x):
        return self.layer(x).square().mean() * self.read(self)


def rows():
    return torch.randn(8, 4)


def step_and_eager(read, size=4):
    model, eager = (seeded(lambda: Scaled(read, size)) for _ in range(2))
    return (
        model,
        shardir.parallelize(model, rows(), Mesh(dp=2), optimizer=sgd(model)),
        Eager(eager, sgd(eager)),
    )


READS = {
    "numpy": lambda m: float(m.counts.numpy().sum()),
    "numpy of a view": lambda m: float(m.counts[1:].detach().cpu().numpy().sum()),
    "__array__": lambda m: float(np.asarray(m.counts).sum()),
    "tolist": lambda m: sum(m.counts.tolist()),
    "deepcopy": lambda m: copy.deepcopy(m.counts).sum(),
    "a list of tensors": lambda m: torch.tensor([m.counts[0], m.counts.sum()]).sum(),
}


@pytest.mark.parametrize(("name", "size"), [*((name, 4) for name in READS), ("numpy", 5000)])
def test_a_plain_attribute_is_read_and_followed(name, size):
    model, step, eager = step_and_eager(READS[name], size)
    assert_same_steps(step, eager, rows, range(1))
    for each in (model, eager.model):
        each.counts.mul_(0.5)
    assert_same_steps(step, eager, rows, range(1))


def test_a_scalar_attribute_in_a_new_tensor_is_followed():
    model, step, eager = step_and_eager(lambda m: torch.tensor([m.counts, 1.0]).sum(), size=1)
    for each in (model, eager.model):
        each.counts.mul_(0.25)
    assert_same_steps(step, eager, rows, range(1))


def write_through_numpy(m):
    m.counts.numpy()[0] += 1


def write_under_numpy(m):
    table = torch.ones(3)
    array = table.numpy()
    table += 1
    return array[0]


def swallowing(m):
    try:
        return ctypes.c_float.from_address(m.counts.data_ptr()).value
    except Exception:
        return 1.0


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (write_through_numpy, "read-only"),
        (write_under_numpy, "while a NumPy array shows it"),
        (lambda m: torch.from_numpy(m.array).add_(1).sum(), "changed in place"),
        (swallowing, "swallowing needs a tensor's address"),
        (lambda m: m.layer.weight.data_ptr(), "needs a tensor's address"),
        (lambda m: np.from_dlpack(m.counts), "needs a tensor's address"),
        (lambda m: m.counts.untyped_storage().data_ptr(), "needs a tensor's address"),
        (
            lambda m: torch.utils.dlpack.to_dlpack(m.layer.weight.detach()),
            "needs a tensor's address",
        ),
        (lambda m: pickle.dumps(m.counts), "needs a tensor's address"),
        (lambda m: m.layer.weight.detach().numpy(), "depends on a tensor's values"),
        (lambda m: torch.tensor([m.layer.weight.detach().sum()]), "depends on a tensor's values"),
    ],
)
def test_what_a_program_cannot_repeat_is_refused(read, message):
    with pytest.raises(ShardirError, match=message) as caught:
        step_and_eager(read)
    assert __file__ in caught.value.where
    assert "numpy" not in vars(torch.Tensor)


def test_a_temporary_array_may_be_written_to():
    _, step, eager = step_and_eager(
        lambda m: torch.from_numpy(np.ones(2, np.float32)).add_(1).sum()
    )
    assert_same_steps(step, eager, rows, range(1))


def test_a_failed_conversion_to_an_index_reads_no_values():
    def tried(m):
        with suppress(TypeError):
            operator.index(m.layer.weight)
        return 2

    _, step, eager = step_and_eager(tried)
    assert_same_steps(step, eager, rows, range(1))


def test_another_models_live_weight_is_not_taken_for_a_constant():
    other = shardir.distribute(nn.Linear(4, 4), Mesh(tp=2))
    _, step, eager = step_and_eager(lambda _: other.bias.tolist()[0])
    assert_same_steps(step, eager, rows, range(1))
    other.bias.data.add_(1)
    assert_same_steps(step, eager, rows, range(1))


def test_cpp_code_that_takes_a_live_tensors_address_is_refused_by_its_line():
    model = shardir.distribute(
        Scaled(lambda m: torch.utils.dlpack.to_dlpack(m.layer.weight.detach())), Mesh(tp=2)
    )
    with pytest.raises(ShardirError, match=r"(?s)address in C\+\+.*to_dlpack"):
        model(rows())


def test_lazy_init_reads_an_earlier_tensor():
    sizes = torch.tensor([3, 5])
    with shardir.lazy_init():
        layer = nn.Linear(*map(int, sizes.numpy()))
    assert layer.weight.shape == (5, 3)
