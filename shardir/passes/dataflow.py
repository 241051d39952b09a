"""Following def-use edges between the ops of a block."""

from collections.abc import Iterable, Sequence

from xdsl.ir import Operation


def producers(op: Operation) -> list[Operation]:
    """Returns the ops that make the operands of `op`. A block's arguments have none."""
    return [operand.owner for operand in op.operands if isinstance(operand.owner, Operation)]


def consumers(op: Operation) -> list[Operation]:
    """Returns the ops that read the results of `op`, once for each use."""
    return [use.operation for result in op.results for use in result.uses]


def backward_slice(roots: Iterable[Operation], ops: Sequence[Operation]) -> list[Operation]:
    """Returns those of `ops` that are among `roots`, or that the roots depend on through `ops`.

    Both `ops` and the result are in program order.
    """
    found = set(roots)
    for op in reversed(ops):
        if op in found:
            found.update(producers(op))
    return [op for op in ops if op in found]
