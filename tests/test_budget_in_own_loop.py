"""The memory budget and mixed precision, when the optimizer is the loop's and the first call may not train."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.api.distribute import distributed
from shardir.passes.cost import estimate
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
    step = shardir.parallelize(model, X, Mesh(dp=2), optimizer=torch.optim.NAdam(model.parameters()), zero=zero)
    memory = estimate(step.program.module).memory
    assert memory["optimizer"] == 2 * WEIGHTS // share and memory["gradients"] >= WEIGHTS // 2


def test_an_evaluation_before_training_does_not_round_the_masters():
    models = [shardir.distribute(seeded(Stack), Mesh(dp=2), precision="bf16", zero=1) for _ in range(2)]
    first, second = (train(model, evaluate_first=bool(index)) for index, model in enumerate(models))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_an_evaluation_before_training_leaves_zero_to_the_budget():
    model = shardir.distribute(seeded(Stack), Mesh(dp=4), memory_limit=2 * WEIGHTS)
    torch.testing.assert_close(train(model, evaluate_first=True), train(seeded(Stack), evaluate_first=True))
    assert distributed(model).sharded.programs.zero == 3


def test_gradients_are_sharded_if_the_budget_needs_that():
    model = shardir.distribute(seeded(Stack), Mesh(dp=8), memory_limit=5 * WEIGHTS // 4)
    torch.testing.assert_close(train(model, evaluate_first=False), train(seeded(Stack), evaluate_first=False))
