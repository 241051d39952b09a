"""Calls and branches: `func.call` and `scf.if` in a program's text, and `torch.cond` in a model."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import cond as imported_cond
from torch import nn

import shardir
from shardir import Mesh, Program, ShardirError
from tests.parity import (
    Eager,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.traffic import bytes_in, gathered_shapes

MESH = Mesh(dp=2, tp=2)
PLAN = {"*.0": "colwise", "*.2": "rowwise"}

CALLS = """
dist.mesh @m = <a = 2>
!t = tensor<6x4xf32>
!rows = !dist.tensor<6x4xf32, @m, [a, _]>
!columns = !dist.tensor<6x4xf32, @m, [_, a]>
func.func @twice(%x: !t) -> !t {
  %y = aten.mul(%x) {other = 2} : !t
  func.return %y : !t
}
func.func @main(%x: !rows, %y: !columns, %c: i1) -> (!t, !t) {
  %0 = func.call @twice(%x) : (!rows) -> !t
  %1 = scf.if %c -> (!t) {
    %2 = func.call @twice(%y) : (!columns) -> !t
    scf.yield %2 : !t
  } else {
    scf.yield %y : !columns
  }
  func.return %0, %1 : !t, !t
}
"""

LOWERED = """
dist.mesh @m = <a = 2>
!rows = !dist.tensor<6x4xf32, @m, [a, _]>
!whole = !dist.tensor<6x4xf32, @m, [_, _]>
func.func @gathered(%x: !rows) -> !whole {
  %y = dist.all_gather %x over a : !whole
  func.return %y : !whole
}
func.func @main(%x: !rows) -> !whole {
  %y = func.call @gathered(%x) : (!rows) -> !whole
  func.return %y : !whole
}
"""

NOISE = """
dist.mesh @m = <a = 2>
func.func @noise() -> tensor<64xf32> {
  %y = aten.rand() {site = 0} : tensor<64xf32>
  func.return %y : tensor<64xf32>
}
func.func @main(%x: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xf32>) {
  %0 = func.call @noise() : () -> tensor<64xf32>
  %1 = func.call @noise() : () -> tensor<64xf32>
  func.return %0, %1 : tensor<64xf32>, tensor<64xf32>
}
"""


def test_one_callee_serves_two_layouts_and_a_branch():
    step = shardir.Step(Program.parse(CALLS))
    x, y = torch.randn(2, 6, 4)
    for condition in (True, False):
        results = step((x, y, torch.tensor(condition)))
        assert_close(list(results), [2 * x, 2 * y if condition else y])
    assert bytes_in(step.program) == 0


def test_a_lowered_program_may_call():
    x = torch.randn(6, 4)
    assert_close(shardir.Step(Program.parse(LOWERED))(x), x)


def test_each_call_draws_new_numbers():
    assert not torch.equal(*shardir.Step(Program.parse(NOISE))(torch.zeros(64)))


def python_cond(pred, if_true, if_false, operands):
    return if_true(*operands) if pred else if_false(*operands)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


class Branching(nn.Module):
    """The second branch gives NaN on the inputs that take the first, and so do its gradients."""

    def __init__(self, traced=True):
        super().__init__()
        self.first, self.left, self.right = mlp(), mlp(), mlp()
        self.traced = traced

    def forward(self, x, sign):
        cond = torch.cond if self.traced else python_cond
        h = self.first(x)

        def if_false(h):
            inner = cond(h.sum() > 0, torch.sin, torch.cos, (h,))
            return self.right(inner) * (-sign.sum() * h.exp()).sqrt(), h.mean()

        y, extra = cond(sign.sum() > 0, lambda h: (self.left(h), h.amax()), if_false, (h,))
        return (y + h).square().mean() + extra


def signed(rows=4):
    return torch.randn(rows, 4), torch.randn(1).expand(rows).clone()


@pytest.mark.any_device
@pytest.mark.sampled(keep=["plain"], count=1)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="plain"),
        {"zero": 3},
        {"recompute": ["left", "right"]},
        pytest.param({"backend": "inductor"}, marks=pytest.mark.real_gpu),
    ],
    ids=str,
)
def test_a_branch_that_is_not_taken_changes_nothing(options):
    step = parallel_step(Branching, signed, MESH, plan=PLAN, **options)
    assert_same_steps(step, eager_step(partial(Branching, False)), signed, range(6))
    assert options or not gathered_shapes(step.program)


@pytest.mark.slow
def test_torchs_own_cond_is_the_reference_at_any_size_and_in_the_users_loop():
    model = shardir.distribute(seeded(Branching), MESH, plan=PLAN)
    ours, eager = Eager(model, sgd(model)), eager_step(Branching)
    for rows in (4, 6, 5):
        assert_same_steps(ours, eager, partial(signed, rows), range(2))


class Imported(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = mlp()

    def forward(self, x, sign):
        return imported_cond(sign.sum() > 0, lambda x: self.layer(x).sin(), self.layer, (x,)).sum()


@pytest.mark.slow
def test_a_cond_that_is_imported_by_name_or_exported():
    assert_parity(Imported, signed, MESH)
    model, (x, sign) = Imported(), signed()
    expected = [model(x, sign), model(x, -sign)]
    step = shardir.parallelize(torch.export.export(model, (x, sign)).module(), (x, sign), MESH)
    assert_close([step((x, sign)), step((x, -sign))], expected)


class Untraceable(Branching):
    def forward(self, x, sign):
        return super().forward(x if x.sum() > 0 else -x, sign)


@pytest.mark.slow
def test_a_call_that_runs_op_by_op_may_branch():
    model = shardir.distribute(seeded(Untraceable), MESH, plan=PLAN)
    assert_same_steps(Eager(model, sgd(model)), eager_step(partial(Untraceable, False)), signed)


def random_branch(rng, layers, depth):
    """Returns a function of `cond` and a tensor, which may branch again."""
    layer = rng.choice(layers)
    if not depth or rng.random() < 0.3:
        function = rng.choice([torch.sin, torch.tanh, lambda x: x.softmax(0)])
        return lambda cond, x: function(layer(x))
    sides = [random_branch(rng, layers, depth - 1) for _ in range(2)]
    return lambda cond, x: (
        x + cond(layer(x).sum() > 0, *(partial(side, cond) for side in sides), (x.cos(),))
    )


class Tree(nn.Module):
    def __init__(self, seed, traced):
        super().__init__()
        self.layers = nn.ModuleList(mlp() for _ in range(3))
        self.tree, self.traced = random_branch(random.Random(seed), list(self.layers), 3), traced

    def forward(self, x, sign):
        return self.tree(torch.cond if self.traced else python_cond, x).square().mean()


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("seed", range(20))
def test_random_branches(seed):
    step = parallel_step(partial(Tree, seed, True), signed, MESH, plan=PLAN)
    assert_same_steps(step, eager_step(partial(Tree, seed, False)), signed, range(4))


class Wrong(nn.Module):
    def __init__(self, branch, pred=lambda x: x.sum() > 0):
        super().__init__()
        self.norm, self.branch, self.pred = nn.BatchNorm1d(4), branch, pred

    def forward(self, x, sign):
        return torch.cond(
            self.pred(x), partial(self.branch, self), torch.sin, (self.norm(x),)
        ).sum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([lambda model, x: x[:1]], "must return the same shapes and dtypes"),
        ([lambda model, x: x.relu_()], "changes a tensor from outside it"),
        ([lambda model, x: model.norm(x)], "changes a tensor from outside it"),
        ([lambda model, x: F.dropout(x)], "a branch of torch.cond draws random numbers"),
        ([lambda model, x: x.cos(), lambda x: x > 0], "must be one value"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ShardirError, match=message):
        parallel_step(partial(Wrong, *arguments), signed, MESH, rng="exact")
