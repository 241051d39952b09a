"""The pure functions behind pipelines: schedules, balanced cuts, and the deadlock check."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardir
from shardir.dialects.dist.schedule import ScheduleOp, Task
from shardir.dialects.module import body_ops
from shardir.options.definitions import OPTIONS
from shardir.passes.pipelining.cuts import balance
from shardir.passes.pipelining.deadlock import stuck
from shardir.passes.pipelining.schedules import SCHEDULES, calls_by_rank
from shardir.passes.pipelining.timeline import chain, timeline

seeded = settings(derandomize=True, deadline=None, max_examples=100)
ranks, chunks, counts = st.integers(1, 6), st.integers(1, 3), st.integers(1, 14)


@st.composite
def pipelines(draw):
    name, size = draw(st.sampled_from(list(SCHEDULES))), draw(ranks)
    return (
        name,
        size,
        size * (draw(chunks) if SCHEDULES[name].allows_more_stages else 1),
        draw(counts),
    )


def slots_of(name, size, stages, count):
    return timeline(calls_by_rank(name, size, stages, count), stages, count)


def most_in_flight(name, size, stages, count):
    """For each rank, the most microbatches between their forward call and their last one."""
    change = {"forward": 1, "weights" if name == "zero-bubble" else "backward": -1}
    by_rank = calls_by_rank(name, size, stages, count)
    return [
        max(itertools.accumulate(change.get(call.task.phase, 0) for call in calls))
        for calls in by_rank
    ]


def in_sequence(slots):
    return all(before.end <= after.start for before, after in itertools.pairwise(slots))


@seeded
@given(pipelines())
def test_every_call_runs_once_after_what_it_needs(pipeline):
    name, size, stages, count = pipeline
    slots = slots_of(*pipeline)
    for microbatch in range(count):
        own = {slot.call.task: slot for slot in slots if slot.call.microbatch == microbatch}
        assert in_sequence(own[task] for task in chain(stages))
        for stage in range(stages) if name == "zero-bubble" else ():
            assert in_sequence([own[Task(stage, "backward")], own[Task(stage, "weights")]])
    for rank, calls in enumerate(calls_by_rank(*pipeline)):
        own = [slot for slot in slots if slot.call.task.stage % size == rank]
        assert in_sequence(own) and [slot.call for slot in own] == calls


@seeded
@given(pipelines(), counts)
def test_a_schedule_can_be_written_out_and_serves_fewer_microbatches(pipeline, fewer):
    _, size, stages, count = pipeline
    text = " ".join(str(call) for calls in calls_by_rank(*pipeline) for call in calls)
    assert slots_of(text, size, stages, count) == slots_of(*pipeline)
    assert {
        slot.call.microbatch for slot in slots_of(text, size, stages, min(fewer, count))
    } <= set(range(fewer))


@seeded
@given(ranks, chunks, counts)
def test_activations_are_bounded_by_the_stages(size, chunk_count, count):
    assert most_in_flight("1f1b", size, size, count) == [
        min(count, size - rank) for rank in range(size)
    ]
    assert most_in_flight("gpipe", size, size, count) == [count] * size
    assert most_in_flight("zero-bubble", size, size, count) == [min(count, size)] * size
    interleaved = max(most_in_flight("interleaved", size, size * chunk_count, count))
    assert (
        max(most_in_flight("zero-bubble", size, size * chunk_count, count))
        <= interleaved
        < size * (chunk_count + 1)
    )


@seeded
@given(ranks, chunks, st.integers(1, 3))
def test_the_bubble_is_one_call_for_each_further_rank(size, chunk_count, rounds):
    """A forward and a backward call, or with zero-bubble only the forward one."""
    count, many = size * rounds, size * chunk_count
    for name, stages, idle in (
        ("1f1b", size, 3),
        ("gpipe", size, 3),
        ("interleaved", many, 3),
        ("zero-bubble", many, 1),
    ):
        length = max(slot.end for slot in slots_of(name, size, stages, count))
        assert length == 3 * count * stages // size + idle * (size - 1)


def test_the_option_offers_every_schedule():
    assert OPTIONS["schedule"].kind.choices == tuple(SCHEDULES)


@pytest.mark.parametrize("name", [None, *SCHEDULES])
def test_a_compiled_program_runs_the_calls_that_are_tested_here(name):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(6)))
    training = {
        "optimizer": torch.optim.SGD(model.parameters()),
        "loss": lambda model, x: model(x).square().sum(),
    }
    program = shardir.export(
        model, torch.ones(5, 2), shardir.Mesh(pp=3), microbatches=5, schedule=name, **training
    )
    shardir.PassManager("auto-parallel").run(program)
    (schedule,) = (op for op in body_ops(program.module) if isinstance(op, ScheduleOp))
    tested = name or "1f1b"
    for rank, calls in enumerate(
        calls_by_rank(tested, 3, 3 * SCHEDULES[tested].stages_per_rank, 5)
    ):
        if (name, rank) == (
            "zero-bubble",
            0,
        ):  # no stage waits for stage 0, so all its work is for its weights
            calls = [call for call in calls if call.task.phase != "backward"]
        assert [call for call in schedule.calls if call.task.stage % 3 == rank] == calls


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
    assert not stuck(
        [[i for i, parties in enumerate(meetings) if party in parties] for party in range(4)]
    )


def test_a_ring_of_blocking_sends_is_stuck():
    assert stuck([["first", "ab", "ca"], ["first", "bc", "ab"], ["ca", "bc"]]) == {0: 1, 1: 1, 2: 0}
