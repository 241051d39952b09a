"""ZeRO within groups of ranks (HSDP). On real processes, this file is the script of each rank."""

import sys

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.dist.collectives import CommunicationOp
from shardir.dialects.module import functions_of, steps_of
from shardir.passes.cost import estimate
from shardir.passes.planning.given import plan_of
from shardir.passes.resharding import collectives_of
from shardir.passes.sharding.zero import group_axes
from shardir.passes.training.group_zero import group_sizes, with_group
from tests import zoo
from tests.launcher import script_on_processes
from tests.parity import adamw, assert_close, assert_same_steps, eager_step, parallel_step, seeded


class Stack(nn.Sequential):
    def __init__(self, width=8, **options):
        super().__init__(*(nn.Linear(width, width, **options) for _ in range(3)))

    def forward(self, x):
        return super().forward(x).square().mean()


def rows():
    return torch.randn(13, 8)


@pytest.mark.parametrize(
    ("mesh", "size", "group_of_last"),
    [
        (Mesh(dp=8), 4, [4, 5, 6, 7]),
        (Mesh(dp=4, tp=2), 2, [5, 7]),
        (Mesh(dp=4, ep=2), 4, [4, 5, 6, 7]),
        (Mesh(dp=2, ep=4), 2, [6, 7]),
        (Mesh(dp=2), 1, [1]),
        (Mesh(dp=4, ranks=[3, 1, 2, 0]), 2, [3, 1]),
    ],
)
def test_a_group_is_neighbours(mesh, size, group_of_last):
    grouped = with_group(mesh, size)
    assert grouped.group(group_axes(grouped, size), mesh.size - 1) == group_of_last
    assert with_group(grouped, size) == grouped


def test_a_group_fills_the_inner_axes_first():
    assert group_sizes(Mesh(dp=6, ep=2, tp=2)) == [1, 2, 4, 6, 12]


@pytest.mark.parametrize(("zero", "microbatches"), [(1, None), (2, 2), (3, None), (3, 3)])
def test_only_gradient_shards_cross_the_groups_and_only_once(zero, microbatches):
    step = parallel_step(
        Stack, rows, Mesh(dp=6), adamw, zero=zero, zero_group=2, microbatches=microbatches
    )
    assert_same_steps(step, eager_step(Stack, adamw), rows, range(2))
    states = [step.local_state(rank) for rank in range(6)]
    assert all(state["0.weight.exp_avg"].numel() == 32 for state in states)
    assert all(state["0.weight"].numel() == (32 if zero == 3 else 64) for state in states)
    assert_close(states[2:], states[:2] * 2, rtol=0, atol=0)
    crossing = [
        (function.sym_name.data, op.name, collective.source.largest_shard)
        for function in steps_of(step.program.module)
        for op in function.body.block.ops
        for collective in (collectives_of(op) if isinstance(op, CommunicationOp) else ())
        if "dp.0" in dict(collective.axes)
    ]
    assert {entry[:2] for entry in crossing} == {("step", "dist.all_reduce")}
    assert sum(elements for *_, elements in crossing) == 3 * (64 + 8) / 2 + 1  # and the loss


@pytest.mark.slow
def test_a_llama_on_every_axis():
    make_model, options = (
        zoo.ZOO["llama"][0],
        dict(plan="megatron", microbatches=2, clip_grad_norm=0.5),
    )
    step = parallel_step(
        make_model, zoo.text, Mesh(pp=2, dp=4, tp=2), adamw, zero=3, zero_group=2, **options
    )
    assert_same_steps(
        step, eager_step(make_model, adamw, **options), lambda: zoo.text(9, 8), range(2)
    )
    assert "@mesh" not in plan_of(step.program.module)


def compiled(**options):
    model = Stack(8192, device="meta")
    program = shardir.export(
        model, torch.empty(256, 8192), Mesh(dp=32), optimizer=adamw(model), **options
    )
    shardir.PassManager("auto-parallel").run(program)
    return program.module


def test_groups_of_a_node_are_predicted_to_save_time_and_cost_memory():
    grouped, spread = (
        estimate(compiled(zero=3, zero_group=size, microbatches=8)) for size in (8, None)
    )
    assert grouped.seconds < spread.seconds and grouped.peak_bytes > spread.peak_bytes


def test_the_sum_over_groups_starts_while_the_backward_pass_goes_on():
    step = functions_of(compiled(zero=3, zero_group=8))["step"]
    names = [op.name for op in step.body.block.ops]
    assert "aten.mm" in names[names.index("dist.all_reduce") :]


def test_a_memory_limit_chooses_the_stage_within_the_groups():
    wanted = estimate(compiled(zero=1, zero_group=8)).peak_bytes
    assert estimate(compiled(zero_group=8, memory_limit=wanted)).peak_bytes == wanted


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        (Mesh(dp=4), dict(zero=1, zero_group=3), "the choices are 1, 2, 4"),
        (Mesh(dp=4), dict(zero=1, zero_group=8), "the choices are 1, 2, 4"),
        (Mesh(dp=4), dict(zero=1, zero_group=0), "zero_group must be an integer"),
        (Mesh(dp=4), dict(zero_group=2), "zero_group needs zero=1, 2 or 3"),
        (Mesh(tp=4), dict(zero_group=2), "needs a 'dp' axis"),
    ],
)
def test_bad_groups_are_refused(mesh, options, message):
    with pytest.raises(ShardirError, match=message):
        parallel_step(Stack, rows, mesh, **options)


def test_a_whole_job(tmp_path):
    eager, step = (
        eager_step(Stack, adamw),
        parallel_step(Stack, rows, Mesh(dp=4), adamw, zero=3, zero_group=2),
    )
    assert_same_steps(step, eager, rows, [0])
    assert_same_steps(step, eager, lambda: rows()[:5], [1])
    assert_close(step.evaluate(seeded(rows)), eager.model(seeded(rows)).detach())
    for turn, (zero, size) in enumerate([(1, None), (2, 2)], start=2):
        step.save(tmp_path)
        step = parallel_step(Stack, rows, Mesh(dp=4), adamw, lazy=True, zero=zero, zero_group=size)
        step.load(tmp_path)
        assert_same_steps(step, eager, rows, [turn])


def test_four_processes(tmp_path):
    assert script_on_processes("tests.test_zero_group", 4, tmp_path).count("rank is done") == 4


if __name__ == "__main__":
    test_a_whole_job(sys.argv[1])
    print("rank is done", flush=True)
