"""Pipeline schedules, as data: which stage runs which microbatch when. Stage `s` lives on rank `s % ranks`."""

from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from shardir.dialects.dist.axes import AxisRole, axis_name
from shardir.dialects.dist.schedule import StageCall, Task
from shardir.errors import ShardirError

STAGE_AXIS = axis_name(AxisRole.PIPELINE)

_DURATION = {"forward": 1, "backward": 2}


class Schedule(NamedTuple):
    order: Callable[[int, int, int, int], list[StageCall]]
    """The calls that a rank runs, in order, from (rank, ranks, stages, microbatches)."""
    stages_per_rank: int = 1
    """How many stages a rank gets when the user names none."""
    allows_more_stages: bool = True
    """Whether the user may name more stages than there are ranks."""


class Slot(NamedTuple):
    """A call with its start and end, if a forward call takes 1 and a backward call 2."""

    stage: int
    phase: str
    microbatch: int
    start: int
    end: int

    @property
    def call(self) -> StageCall:
        return StageCall(Task(self.stage, self.phase), self.microbatch)


def _gpipe(rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """All forward calls, and then all backward calls."""
    forward, backward = _forward_and_backward(rank, ranks, stages, microbatches)
    return [call for call in forward + backward if call.microbatch < microbatches]


def _one_f_one_b(rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """A warm-up of forward calls, then one forward and one backward call in turn, then the remaining backward calls.

    With several stages on a rank this is interleaved 1F1B, whose warm-up is longer.
    """
    forward, backward = _forward_and_backward(rank, ranks, stages, microbatches)
    later_ranks = ranks - rank - 1
    warm_up = later_ranks if stages == ranks else 2 * later_ranks + stages - ranks
    warm_up = min(warm_up, len(forward))
    steady = [call for pair in zip(forward[warm_up:], backward, strict=False) for call in pair]
    cool_down = backward[len(forward) - warm_up :]
    return [call for call in forward[:warm_up] + steady + cool_down if call.microbatch < microbatches]


def _forward_and_backward(
    rank: int, ranks: int, stages: int, microbatches: int
) -> tuple[list[StageCall], list[StageCall]]:
    """A rank's calls of each phase. Microbatches go through its stages in groups of `ranks`.

    A short last group is padded with microbatches that do not exist, which the caller drops once it has ordered the
    calls. That keeps the order free of deadlocks for any count.
    """
    own = range(rank, stages, ranks)
    groups = [range(start, start + ranks) for start in range(0, microbatches, ranks)]
    forward = [StageCall(Task(s, "forward"), m) for group in groups for s in own for m in group]
    backward = [StageCall(Task(s, "backward"), m) for group in groups for s in reversed(own) for m in group]
    return forward, backward


SCHEDULES: dict[str, Schedule] = {
    "1f1b": Schedule(_one_f_one_b, allows_more_stages=False),
    "gpipe": Schedule(_gpipe),
    "interleaved": Schedule(_one_f_one_b, stages_per_rank=2),
}
"""By the names that the option `schedule` takes."""

_DEFAULT = Schedule(_one_f_one_b)


def schedule_named(name: str | None) -> Schedule:
    """Without a name it is 1F1B, interleaved if there are more stages than ranks."""
    return _DEFAULT if name is None else SCHEDULES[name]


def calls_of(name: str | None, rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """What one rank runs, in order."""
    return schedule_named(name).order(rank, ranks, stages, microbatches)


def chain(stages: int) -> list[Task]:
    """The tasks that one microbatch goes through: forward through the stages, and backward through them again."""
    return [Task(s, "forward") for s in range(stages)] + [Task(s, "backward") for s in reversed(range(stages))]


def timeline(name: str | None, ranks: int, stages: int, microbatches: int) -> list[Slot]:
    """Simulates a schedule, and returns the calls of all ranks by start time. Each follows the call that it needs."""
    previous = {after: before for before, after in pairwise(chain(stages))}
    queues = [deque(calls_of(name, rank, ranks, stages, microbatches)) for rank in range(ranks)]
    clocks = [0] * ranks
    slots: dict[StageCall, Slot] = {}

    def ready_at(call: StageCall) -> int | None:
        """When the call's input exists, or None if the call that makes it has not been placed yet."""
        if call.task not in previous:
            return 0
        needed = slots.get(StageCall(previous[call.task], call.microbatch))
        return needed.end if needed else None

    while any(queues):
        placed = len(slots)
        for rank, queue in enumerate(queues):
            while queue and (ready := ready_at(queue[0])) is not None:
                call, start = queue.popleft(), max(clocks[rank], ready)
                clocks[rank] = start + _DURATION[call.task.phase]
                slots[call] = Slot(*call.task, call.microbatch, start, clocks[rank])
        if len(slots) == placed:
            raise ShardirError(f"schedule {name!r} cannot run {stages} stages on {ranks} ranks; use 'interleaved'")
    return sorted(slots.values(), key=lambda slot: (slot.start, slot.end, slot.stage))
