"""Following def-use edges between the ops of a block."""

from collections.abc import Iterable, Sequence

from xdsl.ir import Operation, SSAValue


def producers(op: Operation) -> list[Operation]:
    """Returns the ops that make the operands of `op`. A block's arguments have none."""
    return [operand.owner for operand in op.operands if isinstance(operand.owner, Operation)]


def consumers(op: Operation) -> list[Operation]:
    """Returns the ops that read the results of `op`, once for each use."""
    return [use.operation for result in op.results for use in result.uses]


def looked_up(arguments: Sequence[SSAValue], ops: Sequence[Operation]) -> set[SSAValue]:
    """Returns the arguments that make the table of an embedding, and no embedding's indices.

    The rows of such an argument are no examples, whatever their number: any example may read any of
    them. The images of a vision-language model are the usual case.
    """
    embeddings = [op for op in ops if op.name == "aten.embedding"]

    def arguments_behind(operand: int) -> set[SSAValue]:
        values = [op.operands[operand] for op in embeddings]
        roots = (value.owner for value in values if isinstance(value.owner, Operation))
        read = (value for op in backward_slice(roots, ops) for value in op.operands)
        return {*values, *read}.intersection(arguments)

    tables = arguments_behind(0)
    return tables and tables - arguments_behind(1)


def backward_slice(roots: Iterable[Operation], ops: Sequence[Operation]) -> list[Operation]:
    """Returns those of `ops` that are among `roots`, or that the roots depend on through `ops`.

    Both `ops` and the result are in program order.
    """
    found = set(roots)
    for op in reversed(ops):
        if op in found:
            found.update(producers(op))
    return [op for op in ops if op in found]
