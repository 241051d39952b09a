"""The search for a plan. Nothing here runs a step: plans are compared by their estimates."""

import itertools
import json
import logging

import pytest
import torch
from torch import nn

import shardir
from shardir.dialects.settings import options_of, update_options
from shardir.passes.cost import estimate
from shardir.passes.planning.given import apply_plan
from tests.zoo import FAST_LINKS, ZOO


class Stack(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().sum()


def stack(mesh, *widths, rows=4096, **options):
    with torch.device("meta"):
        model = Stack(*widths)
    optimizer = torch.optim.AdamW(model.parameters())
    return shardir.export(model, torch.empty(rows, widths[0]), mesh, optimizer=optimizer, **options)


def compiled(program, plan=None, passes="auto-parallel"):
    program = program.clone()
    if isinstance(plan, dict):
        apply_plan(program.module, plan)
    elif plan:
        update_options(program.module, plan=plan)
    return shardir.PassManager.parse(passes).run(program)


def every_plan(program, axes):
    """Each axis on each dim of each weight, or on none."""
    places = list(itertools.product([0, 1, None], repeat=len(axes)))
    dims = [
        ["*".join(a for a, at in zip(axes, place, strict=True) if at == d) or "_" for d in (0, 1)]
        for place in places
    ]
    names = list(program.plan)
    for layouts in itertools.product(dims, repeat=len(names)):
        yield {name: f"[{', '.join(layout)}]" for name, layout in zip(names, layouts, strict=True)}


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize(
    ("sizes", "widths", "rows"),
    [
        ({"tp": 2}, (1024, 4096, 1024), 4096),
        ({"tp": 4}, (4096, 512, 4096, 256), 2048),
        ({"dp": 2, "tp": 4}, (512, 8192, 8192, 64), 512),
        ({"tp": 2}, (16, 64, 16), 8),
        ({"a": 2, "b": 4}, (4096, 4096, 4096), 4096),
    ],
)
def test_the_solver_equals_exhaustive_search(sizes, widths, rows):
    program = stack(shardir.Mesh(**sizes), *widths, rows=rows)
    axes = [axis for axis in sizes if axis != "dp"]
    best = min(
        estimate(compiled(program, plan).module).seconds for plan in every_plan(program, axes)
    )
    assert estimate(compiled(program).module).seconds <= best * (1 + 1e-9)


@pytest.mark.sampled(count=3)
@pytest.mark.parametrize("name", ZOO)
def test_the_plan_is_never_slower_than_megatron_or_data_parallelism(name):
    make_model, make_batch = ZOO[name]
    model, mesh = make_model(), shardir.Mesh(dp=2, tp=2)
    cluster = FAST_LINKS | {"node_bandwidth": 1e12}
    program = shardir.export(
        model, make_batch(), mesh, optimizer=torch.optim.AdamW(model.parameters()), cluster=cluster
    )
    auto, *others = (
        estimate(compiled(program, plan).module).seconds for plan in ("auto", "megatron", "given")
    )
    assert auto <= min(others)


def test_a_plan_survives_json_and_gives_the_same_program():
    program = stack(shardir.Mesh(dp=2, tp=4), 512, 8192, 8192, 64)
    found = compiled(program)
    again = compiled(program, json.loads(json.dumps(found.plan)))
    assert any("tp" in layout for layout in found.plan.values())
    assert (again.plan, estimate(again.module).seconds) == (
        found.plan,
        estimate(found.module).seconds,
    )


@pytest.mark.parametrize("depth", [2, 24])
def test_a_stack_of_equal_matrices_alternates_columns_and_rows(depth):
    program = stack(shardir.Mesh(tp=2), *[4096] * (depth + 1))
    pairs = {name: "[_, tp]" if index % 2 else "[tp, _]" for index, name in enumerate(program.plan)}
    assert (
        estimate(compiled(program).module).seconds
        <= estimate(compiled(program, pairs).module).seconds
    )


def test_written_layouts_stay():
    program = stack(shardir.Mesh(tp=2), 1024, 4096, 1024, 4096, 1024)
    apply_plan(program.module, {"layers.0.weight": "[_, _]"})
    plan = compiled(program, "auto").plan
    assert plan["layers.0.weight"] == "[_, _]"
    assert "tp" in plan["layers.2.weight"]


def test_zero_rises_only_as_far_as_memory_needs():
    program = stack(shardir.Mesh(dp=8), *[1024] * 9, rows=8)
    peaks = [
        estimate(compiled(program, passes=f"auto-parallel{{zero={z}}}").module).peak_bytes
        for z in range(4)
    ]
    for stage in (0, 1, 3):
        limited = compiled(program, passes=f"auto-parallel{{memory_limit={peaks[stage]}}}")
        assert (options_of(limited.module).zero or 0) == stage


def test_an_impossible_limit_names_the_least_memory():
    program = stack(shardir.Mesh(dp=2, tp=2), 256, 256, 256, rows=8)
    with pytest.raises(
        shardir.ShardirError, match=r"least possible is ([\d,]+) bytes.*What would help"
    ) as refusal:
        compiled(program, passes="auto-parallel{memory_limit=1000}")
    least = int(refusal.value.message.split("least possible is ")[1].split()[0].replace(",", ""))
    assert (
        estimate(
            compiled(program, passes=f"auto-parallel{{memory_limit={least}}}").module
        ).peak_bytes
        <= least
    )


def test_a_time_limit_gives_a_plan_and_says_so(caplog):
    program = stack(shardir.Mesh(a=2, b=2), *[4096] * 5)
    with caplog.at_level(logging.WARNING, "shardir.remarks"):
        planned = compiled(program, passes="plan{time_limit=0.0}")
    assert "best plan so far" in caplog.text
    assert "best plan so far" in str(planned.report())
