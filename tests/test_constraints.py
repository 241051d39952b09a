"""`shardir.constrain` and open dims: each is met, or is an error."""

import logging
import random
from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, PassManager, ShardirError
from shardir.dialects.dist.origin import phase_of
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import mesh_of, states_of
from shardir.passes.order import PIPELINE
from tests.parity import (
    Eager,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.traffic import names_in, ops_of

MESH = Mesh(dp=2, tp=2)


class Mlp(nn.Module):
    """Calls `between[i]` on the result of layer `i`."""

    def __init__(self, *between):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in [(6, 10), (10, 7), (7, 6)])
        self.between = between

    def forward(self, x):
        for layer, function in zip(self.layers, [*self.between, *[torch.sin] * 3], strict=False):
            x = function(layer(x))
        return x.square().mean()


def batch():
    return torch.randn(8, 5, 6)


def pinned(layout):
    return lambda x: shardir.constrain(x, layout).tanh()


def propagated(model, mesh=MESH, **options):
    program = shardir.export(model, batch(), mesh, optimizer=sgd(model), **options)
    return PassManager(PIPELINE.through("propagate")).run(program)


def constraints_in(program):
    found = (op for op in ops_of(program) if op.name == "dist.constrain")
    return [(phase_of(op), str(layout_of(op.result))) for op in found]


def test_outside_shardir_it_returns_its_tensor():
    x = torch.ones(2)
    assert shardir.constrain(x, "[tp]") is x


@pytest.mark.parametrize(
    ("layout", "options", "expected"),
    [
        ("[?, ?, tp]", {}, "[dp, _, tp]"),
        ("[_, ?, tp]", {}, "[_, _, tp]"),
        ("[?, dp, _]", {"plan": "megatron"}, "[_, dp, _]"),
        ("[dp, _, tp]", {"microbatches": 2}, "[dp*mb, _, tp]"),
    ],
)
def test_a_value_and_its_gradient_take_the_layout(layout, options, expected):
    program = propagated(Mlp(pinned(layout)), **options)
    assert constraints_in(program) == [("forward", expected), ("backward", expected)]


def test_weights_follow_a_constraint():
    step = assert_parity(partial(Mlp, pinned("[?, ?, tp]")), batch, MESH, plan={})
    states = states_of(step.program.module)
    assert [str(states[f"layers.{i}.weight"].tensor.layout) for i in (0, 1)] == [
        "[tp, _]",
        "[_, tp]",
    ]
    assert "dist.all_gather" not in names_in(step.program)


def test_an_open_dim_in_a_plan_follows_the_uses():
    make = partial(Mlp, pinned("[?, ?, tp]"))
    step = assert_parity(make, batch, Mesh(sp=2, tp=2), plan={"layers.0.weight": "[?, sp]"})
    assert str(states_of(step.program.module)["layers.0.weight"].tensor.layout) == "[tp, sp]"


@pytest.mark.slow
@pytest.mark.parametrize("own_loop", [False, True])
def test_an_axis_that_is_split_for_a_reshape_serves_later_programs(own_loop, tmp_path):
    def in_halves(x):
        wide = shardir.constrain(x @ torch.arange(160.0).view(10, 16).cos(), "[?, ?, tp]")
        return x * wide.unflatten(-1, (2, 8)).sin().mean((-1, -2))[..., None]

    make, mesh = partial(Mlp, in_halves), Mesh(dp=2, tp=4)
    if own_loop:
        model = shardir.distribute(seeded(make), mesh, plan={})
        step = Eager(model, sgd(model))
    else:
        step = parallel_step(make, batch, mesh, plan={})
        assert mesh_of(step.program.module).notation == "dp = 2, tp.0 = 2, tp.1 = 2"
    eager = eager_step(make)
    for rows in (8, 6, 7):
        assert_same_steps(step, eager, partial(torch.randn, rows, 5, 6), range(1))
    if not own_loop:
        step.save(tmp_path)
        resumed = parallel_step(make, batch, MESH)
        resumed.load(tmp_path)
        assert_same_steps(resumed, eager, batch)


def random_layout(rng, mesh):
    dims = [[] for _ in range(4)]
    for axis in rng.sample(mesh.axes, len(mesh.axes)):
        if axis.name != "pp":
            rng.choice(dims).append(axis.name)
    return "[" + ", ".join("*".join(axes) or rng.choice("?_") for axes in dims[:3]) + "]"


@pytest.mark.any_device
@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("seed", range(80))
def test_random_constraints(seed):
    rng = random.Random(seed)
    mesh = rng.choice([MESH, Mesh(dp=3, tp=2), Mesh(cp=2, tp=4), Mesh(pp=2, dp=2, tp=2)])
    choices = {
        "plan": ["auto", "megatron", {}],
        "zero": [0, 1, 3],
        "microbatches": [1, 2],
        "recompute": [[], ["layers.*"]],
    }
    options = {name: rng.choice(values) for name, values in choices.items()}
    if mesh.size_of("dp") == 3:
        options["microbatches"] = 1
    make = partial(Mlp, *(pinned(random_layout(rng, mesh)) for _ in range(3)))
    assert_parity(make, batch, mesh, steps=2, **options)
    for op in ops_of(propagated(seeded(make), mesh, **options)):
        if op.name == "dist.constrain":
            op.check()


def changed_in_place(x):
    shardir.constrain(x, "[?, ?, tp]").relu_()
    return x + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (pinned("[?, ?, ep]"), r"test_constraints.py:\d+: bad layout .* unknown axis 'ep'"),
        (pinned("[?, tp]"), "the layout has 2 dims"),
        (pinned("[tp, ?, tp]"), "axis 'tp' is repeated"),
        (pinned("[?, ?, (3, 4:tp)]"), "the factors multiply to 12"),
        (pinned("[?, ?, pp]"), "'pp' holds stages"),
        (pinned("[_, _, _], partial<sum: tp>"), "cannot be partial"),
        (pinned(["?", "tp"]), "expected constrain"),
        (changed_in_place, "changed in place"),
    ],
)
def test_one_that_cannot_be_met_is_an_error(function, message):
    with pytest.raises(ShardirError, match=message):
        parallel_step(partial(Mlp, function), batch, Mesh(pp=2, tp=2))


def test_uneven_rows_cannot_leave_their_microbatches():
    with pytest.raises(ShardirError, match="would move rows between microbatches"):
        propagated(Mlp(pinned("[_, ?, ?]")), Mesh(dp=3), microbatches=2)


def test_one_whose_result_is_not_used_gets_a_remark(caplog):
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        propagated(Mlp(lambda x: [shardir.constrain(x, "[?, ?, tp]"), x][1]), plan={})
    assert "nothing uses this constraint's result" in caplog.text


def test_one_that_torch_export_drops_gets_a_remark(caplog):
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        torch.export.export(Mlp(pinned("[?, ?, tp]")), (batch(),))
    assert "torch.export does not keep shardir.constrain" in caplog.text


def test_one_in_a_branch_also_runs_on_one_device():
    def branching(x):
        return torch.cond(
            x.sum() > 0, lambda x: shardir.constrain(-x, "[?, ?, tp]"), torch.cos, (x,)
        )

    assert_parity(partial(Mlp, branching), batch, MESH, steps=2)


def test_in_the_users_own_loop_none_is_dropped_in_silence(caplog):
    model = shardir.distribute(Mlp(pinned("[?, ?, ep]")), MESH)
    with pytest.raises(ShardirError, match="unknown axis 'ep'"):
        model(batch())
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        shardir.constrain(model.layers[0].weight, "[tp, _]")
    assert "has no effect on layouts here" in caplog.text
