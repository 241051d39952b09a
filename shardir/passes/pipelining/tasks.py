"""Sorts the loop's ops into tasks. A task is what one stage does for a microbatch in one phase."""

from collections.abc import Mapping, Sequence

from xdsl.ir import Operation

from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import Task, TaskPhase
from shardir.dialects.dist.types import layout_of
from shardir.passes.dataflow import consumers, producers
from shardir.passes.pipelining.timeline import chain


def is_crossing(op: Operation) -> bool:
    """Returns whether an op is a reshard from one stage's ranks to another's."""
    return isinstance(op, ReshardOp) and are_apart(
        layout_of(op.operands[0]), layout_of(op.results[0])
    )


def rank_of(op: Operation) -> int | None:
    """Returns where along the pipeline's axis an op runs, or None if it runs everywhere."""
    return layout_of(op.results[0]).pipeline_rank


def assign_tasks(loop: Sequence[Operation], ranks: int, stages: int) -> dict[Task, list[Operation]]:
    """Returns the ops of each task, with the tasks in the order that a microbatch runs them.

    A layout only names an op's rank, which may have several stages, so the data flow decides among
    them. A crossing belongs to the task that feeds it.
    """
    tasks = chain(stages)
    positions: dict[Operation, int] = {}
    for op in loop:
        positions[op] = _earliest_task(op, positions, tasks, ranks)
    for op in reversed(loop):
        if tasks[positions[op]].phase == TaskPhase.BACKWARD:
            positions[op] = _latest_task(op, positions)
    grouped: dict[Task, list[Operation]] = {task: [] for task in tasks}
    for op in loop:
        grouped[tasks[positions[op]]].append(op)
    return grouped


def _earliest_task(
    op: Operation, positions: Mapping[Operation, int], tasks: Sequence[Task], ranks: int
) -> int:
    """Returns the position of the first task that has the op's rank and phase, and its operands."""
    # What a crossing sends arrives for the next task at the earliest.
    arrivals = (
        positions[source] + 1 if is_crossing(source) else positions[source]
        for source in producers(op)
        if source in positions
    )
    for position in range(max(arrivals, default=0), len(tasks)):
        stage, phase = tasks[position]
        fits_phase = phase == TaskPhase.BACKWARD or phase_of(op) == Phase.FORWARD
        if is_crossing(op) or (fits_phase and rank_of(op) in (None, stage % ranks)):
            return position
    raise error_at(
        op, f"{op.name} needs a gradient from an earlier stage, so no schedule can run it"
    )


def _latest_task(op: Operation, positions: Mapping[Operation, int]) -> int:
    """Returns the position of the first task that uses an op, if the op can wait until then.

    A recomputed op could otherwise run a whole stage too early.
    """
    users = consumers(op)
    if is_crossing(op) or any(user not in positions or is_crossing(user) for user in users):
        return positions[op]
    return min((positions[user] for user in users), default=positions[op])
