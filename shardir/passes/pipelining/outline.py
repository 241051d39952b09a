"""The loop as functions: one for each stage and phase, and a body that calls them."""

from collections.abc import Collection, Mapping, Sequence

from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.origin import ORIGIN, Origin, OriginAttr, Phase, error_at, origin_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import BODY, Task
from shardir.dialects.dist.types import layout_of
from shardir.passes.pipelining.placement import producers
from shardir.passes.pipelining.timeline import chain


def is_crossing(op: Operation) -> bool:
    """Whether an op is a reshard from one stage's ranks to another's."""
    return isinstance(op, ReshardOp) and are_apart(layout_of(op.operands[0]), layout_of(op.results[0]))


def rank_of(op: Operation) -> int | None:
    """The coordinate along the pipeline's axis at which an op runs, or None if it runs at all of them."""
    return layout_of(op.results[0]).pipeline_rank


def assign_tasks(loop: Sequence[Operation], ranks: int, stages: int) -> dict[Task, list[Operation]]:
    """The ops of each task, in the order of a microbatch's tasks. A crossing belongs to the task that feeds it."""
    tasks = chain(stages)
    positions: dict[Operation, int] = {}
    for op in loop:
        positions[op] = _earliest_task(op, positions, tasks, ranks)
    for op in reversed(loop):
        if tasks[positions[op]].phase == "backward":
            positions[op] = _latest_task(op, positions)
    grouped: dict[Task, list[Operation]] = {task: [] for task in tasks}
    for op in loop:
        grouped[tasks[positions[op]]].append(op)
    return grouped


def _earliest_task(op: Operation, positions: Mapping[Operation, int], tasks: Sequence[Task], ranks: int) -> int:
    """The position of the first task that has the op's rank and phase, and all its operands."""
    # What a crossing sends arrives for the next task at the earliest.
    ready = max((positions[source] + is_crossing(source) for source in producers(op) if source in positions), default=0)
    for position in range(ready, len(tasks)):
        stage, phase = tasks[position]
        fits_phase = phase == "backward" or origin_of(op).phase == "forward"
        if is_crossing(op) or (fits_phase and rank_of(op) in (None, stage % ranks)):
            return position
    raise error_at(op, f"{op.name} needs a gradient from an earlier stage, so no schedule can run it")


def _latest_task(op: Operation, positions: Mapping[Operation, int]) -> int:
    """The position of its first user's task. A recomputed op could otherwise run a whole stage too early."""
    users = [use.operation for result in op.results for use in result.uses]
    if is_crossing(op) or any(user not in positions or is_crossing(user) for user in users):
        return positions[op]
    return min((positions[user] for user in users), default=positions[op])


class _Copier:
    """Copies ops into a new function, which takes what they need from elsewhere as arguments."""

    def __init__(self, repeated: Collection[Operation] = ()) -> None:
        self.block, self.repeated = Block(), repeated
        self.values: dict[SSAValue, SSAValue] = {}
        self.inputs: list[SSAValue] = []
        """The original value behind each argument."""

    def value(self, value: SSAValue) -> SSAValue:
        """What stands for an original value in the new function."""
        if value not in self.values:
            if isinstance(value.owner, Operation) and value.owner in self.repeated:
                self.copy(value.owner)
            else:
                self.inputs.append(value)
                self._bind([value], [self.block.insert_arg(value.type, len(self.block.args))])
        return self.values[value]

    def copy(self, op: Operation) -> None:
        operands = [self.value(operand) for operand in op.operands]
        copy = op.create(operands=operands, result_types=op.result_types, attributes=dict(op.attributes))
        self._bind(op.results, Builder(self.block, like=op).insert(copy).results)

    def call(self, task: Task, name: str, callee: "_Copier", results: Sequence[SSAValue]) -> None:
        call = CallOp(name, [self.value(v) for v in callee.inputs], [result.type for result in results])
        call.attributes[ORIGIN] = OriginAttr(Origin(Phase.FORWARD if task.phase == "forward" else Phase.BACKWARD))
        self._bind(results, Builder(self.block).insert(call).results)

    def finish(self, name: str, results: Sequence[SSAValue]) -> FuncOp:
        self.block.add_op(ReturnOp(*map(self.value, results)))
        return FuncOp(name, (self.block.arg_types, [result.type for result in results]), Region(self.block), "private")

    def _bind(self, originals: Sequence[SSAValue], copies: Sequence[SSAValue]) -> None:
        for original, copy in zip(originals, copies, strict=True):
            self.values[original], copy.name_hint = copy, original.name_hint


def outline(
    tasks: Mapping[Task, Sequence[Operation]], repeated: Collection[Operation], results: Sequence[SSAValue], prefix: str
) -> tuple[list[FuncOp], list[SSAValue]]:
    """Returns the stage functions followed by the body, and the values that the body takes. It returns `results`.

    A stage function has its own copy of each of the `repeated` ops that it needs. All names begin with `prefix`.
    """
    body, functions = _Copier(), list[FuncOp]()
    for task, ops in tasks.items():
        local = [op for op in ops if not is_crossing(op)]
        if local:
            stage, outputs = _Copier(repeated), _used_elsewhere(local)
            for op in local:
                stage.copy(op)
            functions.append(stage.finish(prefix + task.function, outputs))
            body.call(task, prefix + task.function, stage, outputs)
        for op in filter(is_crossing, ops):
            body.copy(op)
    return [*functions, body.finish(prefix + BODY, results)], body.inputs


def _used_elsewhere(ops: Sequence[Operation]) -> list[SSAValue]:
    inside = set(ops)
    return [result for op in ops for result in op.results if any(use.operation not in inside for use in result.uses)]
