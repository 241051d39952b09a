"""Merges each rank's list of calls into one order for all ranks, by simulating them.

Lists that miss a call or would deadlock are refused.
"""

from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, product, starmap
from typing import NamedTuple

from shardir.dialects.dist.schedule import StageCall, Task, TaskPhase
from shardir.support.errors import ShardirError


class TimedSlot(NamedTuple):
    """A call with its start and its end, in made-up units of time.

    A forward call takes 1, a backward call 2, and each half of a split backward call 1.
    """

    call: StageCall
    start: int
    end: int


def chain(stages: int) -> list[Task]:
    """Returns the tasks of one microbatch: forward through the stages, and back again."""
    forward = [Task(stage, TaskPhase.FORWARD) for stage in range(stages)]
    return forward + [Task(stage, TaskPhase.BACKWARD) for stage in reversed(range(stages))]


def split_stages(calls: Collection[StageCall]) -> set[int]:
    """Returns the stages whose weight gradients have calls of their own."""
    return {call.task.stage for call in calls if call.task.phase == TaskPhase.WEIGHTS}


def timeline(
    by_rank: Sequence[Sequence[StageCall]], stages: int, microbatches: int
) -> list[TimedSlot]:
    """Returns the calls of all ranks by start time.

    Each starts once its rank is free and the call that it needs has ended.
    """
    calls = [call for own in by_rank for call in own]
    split = split_stages(calls)
    needs = _dependencies(stages, split)
    _require_each_once(calls, {*chain(stages), *needs}, stages, microbatches)

    queues = [deque(own) for own in by_rank]
    clocks = [0] * len(by_rank)
    slots: dict[StageCall, TimedSlot] = {}
    while any(queues):
        placed = len(slots)
        for rank, queue in enumerate(queues):
            while queue:
                needed = _needed(queue[0], needs)
                if needed and needed not in slots:
                    break
                call = queue.popleft()
                start = max(clocks[rank], slots[needed].end if needed else 0)
                clocks[rank] = start + _duration(call.task, split)
                slots[call] = TimedSlot(call, start, clocks[rank])
        if len(slots) == placed:
            raise _deadlock(queues, needs)
    return sorted(slots.values(), key=lambda slot: (slot.start, slot.end, slot.call.task.stage))


def _dependencies(stages: int, split: Collection[int]) -> dict[Task, Task]:
    """Returns for each task but the first the one that a microbatch must finish before it."""
    needs = {after: before for before, after in pairwise(chain(stages))}
    for stage in split:
        if stage < stages:  # a stage that does not exist is refused later, by name
            needs[Task(stage, TaskPhase.WEIGHTS)] = Task(stage, TaskPhase.BACKWARD)
    return needs


def _needed(call: StageCall, needs: Mapping[Task, Task]) -> StageCall | None:
    return StageCall(needs[call.task], call.microbatch) if call.task in needs else None


def _duration(task: Task, split: Collection[int]) -> int:
    return 2 if task.phase == TaskPhase.BACKWARD and task.stage not in split else 1


def _require_each_once(
    calls: Sequence[StageCall], tasks: Collection[Task], stages: int, microbatches: int
) -> None:
    """Raises unless `calls` has each task exactly once for each microbatch, and no other."""
    counts = Counter(calls)
    if stray := next((call for call in calls if call.task not in tasks), None):
        raise ShardirError(
            f"the schedule has {stray}, but the last stage is {stages - 1}; see stages="
        )
    for call in starmap(StageCall, product(sorted(tasks), range(microbatches))):
        if counts[call] != 1:
            raise ShardirError(
                f"the schedule must have {call} once, but has it {counts[call]} times"
            )


def _deadlock(queues: Sequence[deque[StageCall]], needs: Mapping[Task, Task]) -> ShardirError:
    waits = [f"{queue[0]} waits for {_needed(queue[0], needs)}" for queue in queues if queue]
    return ShardirError(f"the schedule would deadlock: {', while '.join(waits[:4])}")
