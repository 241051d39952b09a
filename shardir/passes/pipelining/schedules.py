"""Pipeline schedules: for each rank, which of its stages runs which microbatch next.

They are pure functions that know nothing of the IR. Stage `s` lives on rank `s % ranks`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from shardir.dialects.dist.axes import AxisRole, axis_name
from shardir.dialects.dist.schedule import StageCall, Task, TaskPhase

STAGE_AXIS = axis_name(AxisRole.PIPELINE)


class Schedule(NamedTuple):
    """A way to order a pipeline's calls, and what it asks of the stages."""

    order: Callable[[int, int, int, int], list[StageCall]]
    """The calls that a rank runs, in order, from (rank, ranks, stages, microbatches).

    A stage's backward pass is split in two if there are calls for its weight gradients.
    """
    stages_per_rank: int = 1
    """How many stages a rank gets when the user names none."""
    allows_more_stages: bool = True
    """Whether the user may name more stages than there are ranks."""


def _gpipe(rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """Lists all forward calls, and then all backward calls."""
    forward, backward = _forward_and_backward(rank, ranks, stages, microbatches)
    return [call for call in forward + backward if call.microbatch < microbatches]


def _one_f_one_b(rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """Lists a warm-up of forward calls, then forward and backward calls in turn, then the rest.

    With several stages on a rank this is interleaved 1F1B, whose warm-up is longer.
    """
    forward, backward = _forward_and_backward(rank, ranks, stages, microbatches)
    later_ranks = ranks - rank - 1
    warm_up = later_ranks if stages == ranks else 2 * later_ranks + stages - ranks
    warm_up = min(warm_up, len(forward))
    steady = [call for pair in zip(forward[warm_up:], backward, strict=False) for call in pair]
    cool_down = backward[len(forward) - warm_up :]
    return [
        call for call in forward[:warm_up] + steady + cool_down if call.microbatch < microbatches
    ]


def _zero_bubble(rank: int, ranks: int, stages: int, microbatches: int) -> list[StageCall]:
    """Lists 1F1B's calls, with rank `r` computing weight gradients `r` backward calls late.

    This is ZB-H1 of Qi et al., 2023. Input gradients travel back sooner, and the later ranks have
    work left for when they would be idle. In 1F1B rank `r` holds `r` microbatches fewer than rank
    0, so now all hold equally many.
    """
    calls = list[StageCall]()
    postponed = deque[StageCall]()
    for call in _one_f_one_b(rank, ranks, stages, microbatches):
        calls.append(call)
        if call.task.phase == TaskPhase.BACKWARD:
            postponed.append(StageCall(Task(call.task.stage, TaskPhase.WEIGHTS), call.microbatch))
        if len(postponed) > rank:
            calls.append(postponed.popleft())
    return [*calls, *postponed]


def _as_written(
    calls: Sequence[StageCall], rank: int, ranks: int, stages: int, microbatches: int
) -> list[StageCall]:
    """Lists a rank's share of the `calls` that the user wrote.

    A batch with few rows has fewer microbatches. Leaving their calls out cannot cause a deadlock.
    """
    return [
        call for call in calls if call.task.stage % ranks == rank and call.microbatch < microbatches
    ]


def _forward_and_backward(
    rank: int, ranks: int, stages: int, microbatches: int
) -> tuple[list[StageCall], list[StageCall]]:
    """Returns a rank's calls of each phase. Microbatches pass its stages in groups of `ranks`.

    A short last group is padded with microbatches that do not exist, which the caller drops once it
    has ordered the calls. That keeps the order free of deadlocks for any count.
    """
    own = range(rank, stages, ranks)
    groups = [range(start, start + ranks) for start in range(0, microbatches, ranks)]

    def calls(phase: TaskPhase, order: Sequence[int]) -> list[StageCall]:
        return [
            StageCall(Task(stage, phase), microbatch)
            for group in groups
            for stage in order
            for microbatch in group
        ]

    return calls(TaskPhase.FORWARD, own), calls(TaskPhase.BACKWARD, own[::-1])


SCHEDULES: dict[str, Schedule] = {
    "1f1b": Schedule(_one_f_one_b, allows_more_stages=False),
    "gpipe": Schedule(_gpipe),
    "interleaved": Schedule(_one_f_one_b, stages_per_rank=2),
    "zero-bubble": Schedule(_zero_bubble),
}
"""The built-in schedules, by the names that the option `schedule` takes."""

_DEFAULT = Schedule(_one_f_one_b)


def schedule_for(option: str | None, ranks: int) -> Schedule:
    """Returns the schedule that the option names or spells out.

    Without the option it is 1F1B, which is interleaved if there are more stages than ranks.
    """
    if calls := written_calls(option):
        last_stage = max(call.task.stage for call in calls)
        return Schedule(partial(_as_written, calls), stages_per_rank=last_stage // ranks + 1)
    return _DEFAULT if option is None else SCHEDULES[option]


def written_calls(option: str | None) -> list[StageCall]:
    """Returns the calls that the option spells out, as in "0F0 0B0". A name has none."""
    if option is None or option in SCHEDULES:
        return []
    return [StageCall.parse(word) for word in option.split()]


def splits_backward(option: str | None) -> bool:
    """Returns whether some stage has calls of its own for its weight gradients."""
    (calls,) = calls_by_rank(option, ranks=1, stages=1, microbatches=1)
    return any(call.task.phase == TaskPhase.WEIGHTS for call in calls)


def calls_by_rank(
    option: str | None, ranks: int, stages: int, microbatches: int
) -> list[list[StageCall]]:
    """Returns what each rank runs, in order."""
    order = schedule_for(option, ranks).order
    return [order(rank, ranks, stages, microbatches) for rank in range(ranks)]
