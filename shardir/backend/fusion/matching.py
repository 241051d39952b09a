"""Finding and replacing small groups of ops."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.state import LoadOp
from shardir.passes.dead_code import erase_dead_producers

Rewrites = Mapping[str, Callable[[AtenOp], object]]
"""By the name of the op that ends the pattern. A rewrite may remove only that op and earlier ones."""


def apply(rewrites: Rewrites, block: Block) -> None:
    for op in list(block.ops):
        if op.parent is not None and isinstance(op, AtenOp) and (rewrite := rewrites.get(op.name)):
            rewrite(op)


def made_by(value: SSAValue | None, name: str, /, **args: object) -> AtenOp | None:
    """The op whose first result is `value`, if it is `aten.<name>` with these arguments. None stands for absent."""
    op = value and value.owner
    is_named = isinstance(op, AtenOp) and op.name == f"aten.{name}" and op.results[0] is value
    return op if is_named and all(op.arg(key) == wanted for key, wanted in args.items()) else None  # pyright: ignore


def only_for(value: SSAValue | None, name: str, /, **args: object) -> AtenOp | None:
    """As `made_by`, if nothing else uses the value, so that the op goes when its user does."""
    return made_by(value, name, **args) if value is not None and value.has_one_use() else None


def first(op: Operation | None) -> SSAValue | None:
    return op.operands[0] if op and op.operands else None


def pairs(op: Operation | None) -> Iterator[tuple[SSAValue, SSAValue]]:
    """The two operands of an `add` or a `mul`, in both orders."""
    if op is not None and len(op.operands) == 2 and "alpha" not in op.attributes:
        a, b = op.operands
        yield from ((a, b), (b, a))


def users(value: SSAValue, name: str) -> list[AtenOp]:
    return [op for use in value.uses if isinstance(op := use.operation, AtenOp) and op.name == f"aten.{name}"]


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    """Hands an op's uses to `values`, and removes it with the ops that only it needed."""
    producers = [operand.owner for operand in op.operands]
    erase(op, values)
    erase_dead_producers(producers)


def can_swap(earlier: Operation, later: Operation, blocks: Callable[[Operation], bool], limit: int = 32) -> bool:
    """Whether work may move between two ops: none in between `blocks` it, and no long way keeps operands alive."""
    op = earlier.next_op
    for _ in range(limit):
        if op is None or op is later or blocks(op):
            break
        op = op.next_op
    return op is later


def is_near(earlier: Operation, later: Operation) -> bool:
    """Work that stands before a collective's wait was put there to hide it, so it must stay."""
    return can_swap(earlier, later, lambda op: not isinstance(op, AtenOp | LoadOp), limit=12)
