"""Dead-code elimination: the pass, and the functions that other passes call."""

from collections.abc import Callable, Iterable, Reversible
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from shardir.dialects.builder import erase
from shardir.dialects.module import functions_of


@dataclass(frozen=True)
class DeadCode(ModulePass):
    """Erases the unused ops that have no effect, and then the ops that only they used.

    Works at any stage. Writes to state stay, and so does a random op that must advance a generator
    as it did in eager PyTorch. In one rank's program communication stays too, since other ranks
    wait for it.
    """

    name = "dead-code"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions_of(op).values():
            erase_dead_ops(function.body.block)


def erase_dead_ops(block: Block, only: Callable[[Operation], bool] = lambda _: True) -> None:
    """Erases the unused ops of a block that have no effect, or `only` some kinds of those."""
    for op in reversed(block.ops):
        if _is_unused(op) and only(op) and is_trivially_dead(op):
            erase(op)


def erase_dead_producers(ops: Iterable[Operation | Block]) -> None:
    """Erases those of `ops` that are dead, and then what only they used.

    A rewrite calls it with the owners of the operands of an op that it has replaced, to avoid a
    walk of the block.
    """
    pending = list(ops)
    while pending:
        op = pending.pop()
        if isinstance(op, Operation) and op.parent is not None and is_trivially_dead(op):
            pending += [operand.owner for operand in op.operands]
            erase(op)


def erase_superseded(ops: Reversible[Operation]) -> None:
    """Erases those of `ops`, given in program order, that are unused, whatever their effects.

    It is for ops whose work now happens elsewhere, such as those that were copied into another
    function.
    """
    for op in reversed(ops):
        if op.results and _is_unused(op):
            erase(op)


def _is_unused(op: Operation) -> bool:
    return all(result.first_use is None for result in op.results)
