"""Pipeline schedules, as data: which stage runs which microbatch when. Stage `s` lives on rank `s % ranks`."""

from collections.abc import Callable
from typing import NamedTuple

from shardir.dialects.dist.schedule import StageCall, Task
from shardir.errors import ShardirError

STAGE_AXIS = "pp"

_DURATION = {"forward": 1, "backward": 2}


class Slot(NamedTuple):
    """A call in time, if a forward call takes 1 and a backward call 2."""

    stage: int
    phase: str
    microbatch: int
    start: int
    end: int


def _gpipe(rank: int, ranks: int, chunks: int, microbatches: int) -> int:
    return chunks * microbatches


def _one_f_one_b(rank: int, ranks: int, chunks: int, microbatches: int) -> int:
    return ranks - rank - 1


def _interleaved(rank: int, ranks: int, chunks: int, microbatches: int) -> int:
    return (chunks - 1) * ranks + (2 if chunks > 1 else 1) * (ranks - rank - 1)


SCHEDULES: dict[str, Callable[[int, int, int, int], int]] = {
    "1f1b": _one_f_one_b,
    "gpipe": _gpipe,
    "interleaved": _interleaved,
}
"""The schedules differ only in how many forward calls a rank runs before it alternates with backward ones."""


def calls_of(name: str, rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """What one rank runs, in order."""
    own = range(rank, stages, ranks)
    # Microbatches go round the ranks in groups. A short last group is filled up with ones that are then left out,
    # which keeps the order valid for any count.
    groups = [range(start, start + ranks) for start in range(0, microbatches, ranks)]
    forward = [StageCall(Task(s, "forward"), m) for group in groups for s in own for m in group]
    backward = [StageCall(Task(s, "backward"), m) for group in groups for s in reversed(own) for m in group]
    ahead = min(len(forward), SCHEDULES[name](rank, ranks, len(own), len(groups) * ranks))
    steady = [call for pair in zip(forward[ahead:], backward, strict=False) for call in pair]
    calls = forward[:ahead] + steady + backward[len(forward) - ahead :]
    return [call for call in calls if call.microbatch < microbatches]


def chain(stages: int) -> list[Task]:
    """The tasks that one microbatch goes through."""
    return [Task(s, "forward") for s in range(stages)] + [Task(s, "backward") for s in reversed(range(stages))]


def timeline(name: str, ranks: int, stages: int, microbatches: int) -> list[Slot]:
    """Every rank's calls in the order in which they start: one order for all ranks, in which no call comes early."""
    tasks = chain(stages)
    previous = dict(zip(tasks[1:], tasks, strict=False))
    queues = [calls_of(name, rank, ranks, stages, microbatches)[::-1] for rank in range(ranks)]
    clocks, ends, slots = [0] * ranks, dict[StageCall, int](), list[Slot]()
    while any(queues):
        done = len(slots)
        for rank, queue in enumerate(queues):
            while queue:
                task, microbatch = queue[-1]
                if (ready := ends.get(StageCall(previous[task], microbatch)) if task in previous else 0) is None:
                    break
                start = max(clocks[rank], ready)
                clocks[rank] = ends[queue.pop()] = start + _DURATION[task.phase]
                slots.append(Slot(*task, microbatch, start, clocks[rank]))
        if len(slots) == done:
            raise ShardirError(f"schedule {name!r} cannot run {stages} stages on {ranks} ranks; use 'interleaved'")
    return sorted(slots, key=lambda slot: (slot.start, slot.end, slot.stage))
