"""Turns the loop's ops into functions: one for each task, and a body that calls them."""

from collections.abc import Collection, Mapping, Sequence

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.origin import Origin, Phase, set_origin
from shardir.dialects.dist.schedule import BODY, Task, TaskPhase
from shardir.passes.outlining import Outliner
from shardir.passes.pipelining.tasks import is_crossing


def outline(
    tasks: Mapping[Task, Sequence[Operation]],
    repeated: Collection[Operation],
    results: Sequence[SSAValue],
    prefix: str,
) -> tuple[list[FuncOp], list[SSAValue]]:
    """Returns the stage functions followed by the body, and the values that the body takes.

    The body returns `results`. It also keeps the reshards between stages, so that a stage function
    runs on one stage alone. A stage function has its own copy of each of the `repeated` ops that it
    needs. All names begin with `prefix`.
    """
    body = Outliner()
    functions: list[FuncOp] = []
    for task, ops in tasks.items():
        if local := [op for op in ops if not is_crossing(op)]:
            functions.append(_outline_task(body, task, local, repeated, prefix + task.function))
        for op in filter(is_crossing, ops):
            body.copy(op)
    return [*functions, body.finish(prefix + BODY, results)], body.inputs


def _outline_task(
    body: Outliner, task: Task, ops: Sequence[Operation], repeated: Collection[Operation], name: str
) -> FuncOp:
    """Returns a function that runs `ops`, and appends a call of it to `body`."""
    stage = Outliner(rematerialized=repeated)
    for op in ops:
        stage.copy(op)
    outputs = _used_elsewhere(ops)
    function = stage.finish(name, outputs)

    arguments = [body.value(value) for value in stage.inputs]
    call = CallOp(name, arguments, [output.type for output in outputs])
    set_origin(call, Origin(Phase.FORWARD if task.phase == TaskPhase.FORWARD else Phase.BACKWARD))
    body.append(call, outputs)
    return function


def _used_elsewhere(ops: Sequence[Operation]) -> list[SSAValue]:
    inside = set(ops)
    results = (result for op in ops for result in op.results)
    return [result for result in results if any(use.operation not in inside for use in result.uses)]
