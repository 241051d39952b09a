"""The pure functions behind pipelines: schedules, balanced cuts, and the deadlock check."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from shardir.dialects.dist.schedule import StageCall, Task
from shardir.passes.pipelining.cuts import balance
from shardir.passes.pipelining.deadlock import stuck
from shardir.passes.pipelining.schedules import SCHEDULES, calls_of, chain, timeline

seeded = settings(derandomize=True, deadline=None, max_examples=100)
ranks, chunks, counts = st.integers(1, 6), st.integers(1, 3), st.integers(1, 14)


@st.composite
def pipelines(draw):
    name, size = draw(st.sampled_from(list(SCHEDULES))), draw(ranks)
    return name, size, size * (1 if name == "1f1b" else draw(chunks)), draw(counts)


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
