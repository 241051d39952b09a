"""The memory budget and mixed precision, when the optimizer is the loop's and the first call may not train."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.passes.cost import estimate
from shardir.session.own_loop.distribution import session_of
from tests.loops import adam, plain
from tests.parity import seeded

WEIGHTS = 4 * 64 * 64 * 4
X = torch.linspace(-1, 1, 8 * 64).view(8, 64)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))

    def forward(self, x):
        return self.layers(x).square().mean()


def train(model, *, evaluate_first):
    optimizer = adam(model)
    for turn in range(2):
        if evaluate_first or turn:
            with torch.no_grad():
                model(X)
        model(X).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [plain(value) for value in model.state_dict().values()]


@pytest.mark.parametrize(("zero", "share"), [(0, 1), (1, 2)])
def test_the_moments_of_an_optimizer_outside_the_program_count(zero, share):
    model = Stack()
    step = shardir.parallelize(
        model, X, Mesh(dp=2), optimizer=torch.optim.NAdam(model.parameters()), zero=zero
    )
    memory = estimate(step.program.module).memory
    assert memory["optimizer"] == 2 * WEIGHTS // share and memory["gradients"] >= WEIGHTS // 2


def test_an_evaluation_before_training_does_not_round_the_masters():
    models = [
        shardir.distribute(seeded(Stack), Mesh(dp=2), precision="bf16", zero=1) for _ in range(2)
    ]
    first, second = (train(model, evaluate_first=bool(index)) for index, model in enumerate(models))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_an_evaluation_before_training_leaves_zero_to_the_budget():
    model = shardir.distribute(seeded(Stack), Mesh(dp=4), memory_limit=2 * WEIGHTS)
    torch.testing.assert_close(
        train(model, evaluate_first=True), train(seeded(Stack), evaluate_first=True)
    )
    assert session_of(model).programs.zero == 3


def test_gradients_are_sharded_if_the_budget_needs_that():
    model = shardir.distribute(seeded(Stack), Mesh(dp=8), memory_limit=5 * WEIGHTS // 4)
    torch.testing.assert_close(
        train(model, evaluate_first=False), train(seeded(Stack), evaluate_first=False)
    )


def accumulate(model, make_optimizer, calls):
    optimizer = make_optimizer(model)
    for _ in range(3):
        for _ in range(calls):
            model(X).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [plain(value) for value in model.state_dict().values()]


def amsgrad(model):
    return torch.optim.Adam(model.parameters(), eps=1e-3, amsgrad=True)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=1e-3, momentum=0.9, centered=True)


@pytest.mark.parametrize(
    ("make_optimizer", "calls", "is_sharded"),
    [(adam, 1, False), (amsgrad, 1, True), (rmsprop, 1, True), (adam, 2, True)],
)
def test_the_limit_counts_the_optimizer_and_kept_gradients(make_optimizer, calls, is_sharded):
    """Weights, gradients and two moments take four copies, and a third moment or kept gradients a fifth."""
    model = shardir.distribute(seeded(Stack), Mesh(dp=2), memory_limit=9 * WEIGHTS // 2)
    expected = accumulate(seeded(Stack), make_optimizer, calls)
    torch.testing.assert_close(accumulate(model, make_optimizer, calls), expected)
    assert bool(session_of(model).programs.zero) == is_sharded


def test_a_limit_without_room_for_the_optimizer_is_refused():
    with pytest.raises(shardir.ShardirError, match="no plan fits"):
        shardir.distribute(Stack(), Mesh(dp=1), memory_limit=3 * WEIGHTS)(X)
