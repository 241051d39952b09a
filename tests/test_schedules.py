"""The pure functions behind pipelines: schedules, balanced cuts, and the deadlock check."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardir
from shardir.dialects.dist.schedule import ScheduleOp, StageCall, Task
from shardir.dialects.module import body_ops
from shardir.options import OPTIONS
from shardir.passes.pipelining.cuts import balance
from shardir.passes.pipelining.deadlock import stuck
from shardir.passes.pipelining.schedules import SCHEDULES, calls_of, chain, timeline

seeded = settings(derandomize=True, deadline=None, max_examples=100)
ranks, chunks, counts = st.integers(1, 6), st.integers(1, 3), st.integers(1, 14)


@st.composite
def pipelines(draw):
    name, size = draw(st.sampled_from(list(SCHEDULES))), draw(ranks)
    return name, size, size * (draw(chunks) if SCHEDULES[name].allows_more_stages else 1), draw(counts)


def most_in_flight(calls):
    return max(itertools.accumulate(1 if call.task.phase == "forward" else -1 for call in calls))


@seeded
@given(pipelines())
def test_every_call_runs_once_after_what_it_needs(pipeline):
    _, size, stages, count = pipeline
    slots = timeline(*pipeline)
    for microbatch in range(count):
        own = [slot for slot in slots if slot.microbatch == microbatch]
        assert [Task(slot.stage, slot.phase) for slot in own] == chain(stages)
        assert all(before.end <= after.start for before, after in itertools.pairwise(own))
    for rank in range(size):
        own = [slot for slot in slots if slot.stage % size == rank]
        assert all(before.end <= after.start for before, after in itertools.pairwise(own))
        assert [StageCall(Task(*slot[:2]), slot.microbatch) for slot in own] == calls_of(
            pipeline[0], rank, *pipeline[1:]
        )


@seeded
@given(ranks, chunks, counts)
def test_activations_are_bounded_by_the_stages(size, chunk_count, count):
    for rank in range(size):
        assert most_in_flight(calls_of("1f1b", rank, size, size, count)) == min(count, size - rank)
        assert most_in_flight(calls_of("gpipe", rank, size, size, count)) == count
        assert most_in_flight(calls_of("interleaved", rank, size, size * chunk_count, count)) < size * (chunk_count + 1)


@seeded
@given(ranks, chunks, st.integers(1, 3))
def test_the_bubble_is_one_call_for_each_further_rank(size, chunk_count, rounds):
    count = size * rounds
    for name, stages in (("1f1b", size), ("gpipe", size), ("interleaved", size * chunk_count)):
        length = max(slot.end for slot in timeline(name, size, stages, count))
        assert length == 3 * (count * stages // size + size - 1)


def test_the_option_offers_every_schedule():
    assert OPTIONS["schedule"].kind.choices == tuple(SCHEDULES)


@pytest.mark.parametrize("name", [None, *SCHEDULES])
def test_a_compiled_program_runs_the_calls_that_are_tested_here(name):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    training = {"optimizer": torch.optim.SGD(model.parameters()), "loss": lambda model, x: model(x).square().sum()}
    program = shardir.export(model, torch.ones(5, 2), shardir.Mesh(pp=3), microbatches=5, schedule=name, **training)
    shardir.PassManager("auto-parallel").run(program)
    (schedule,) = (op for op in body_ops(program.module) if isinstance(op, ScheduleOp))
    tested = name or "1f1b"
    for rank in range(3):
        own = [call for call in schedule.calls if call.task.stage % 3 == rank]
        assert own == calls_of(tested, rank, 3, 3 * SCHEDULES[tested].stages_per_rank, 5)


@seeded
@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.data())
def test_balance_finds_the_cheapest_dearest_part(costs, data):
    parts = data.draw(st.integers(1, len(costs)))

    def dearest(starts):
        return max(sum(costs[a:b]) for a, b in itertools.pairwise([0, *starts, len(costs)]))

    choices = list(itertools.combinations(range(1, len(costs)), parts - 1))
    assert tuple(balance(costs, parts)) in choices
    assert dearest(balance(costs, parts)) == min(map(dearest, choices))


@seeded
@given(st.lists(st.sets(st.integers(0, 3), min_size=1), max_size=12))
def test_meetings_in_one_order_never_block(meetings):
    assert not stuck([[i for i, parties in enumerate(meetings) if party in parties] for party in range(4)])


def test_a_ring_of_blocking_sends_is_stuck():
    assert stuck([["first", "ab", "ca"], ["first", "bc", "ab"], ["ca", "bc"]]) == {0: 1, 1: 1, 2: 0}
