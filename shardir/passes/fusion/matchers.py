"""The questions that rewrite patterns ask of the IR.

Most take None for a match that has failed and pass it on, so they chain. This gives `x` for
`2 * x ** 3`, and None for anything else:

    through(through(value, "mul", other=2), "pow", exponent=3)
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.state import LoadOp
from shardir.passes.dead_code import erase_dead_producers

PatternT = TypeVar("PatternT", bound=RewritePattern)
OnAten = Callable[[PatternT, AtenOp, PatternRewriter], None]
OnAny = Callable[[PatternT, Operation, PatternRewriter], None]

ROOTS: set[str] = set()
"""The names of the ops at which some pattern starts."""


def rooted_at(*names: str) -> Callable[[OnAten[PatternT]], OnAny[PatternT]]:
    """Makes a pattern's `match_and_rewrite` run only on the `aten` ops with these names.

    xDSL's `op_type_rewrite_pattern` cannot serve, since those ops' classes are generated, and so
    have no name to annotate.
    """
    roots = frozenset(f"aten.{name}" for name in names)
    ROOTS.update(roots)

    def decorate(rewrite: OnAten[PatternT]) -> OnAny[PatternT]:
        def match_and_rewrite(self: PatternT, op: Operation, rewriter: PatternRewriter) -> None:
            # A pattern may write the number of rows into its new ops, and that of a ragged op is
            # not the real one.
            if op.name in roots and isinstance(op, AtenOp) and not RAGGED.is_on(op):
                rewrite(self, op, rewriter)

        return match_and_rewrite

    return decorate


def replace(rewriter: PatternRewriter, op: Operation, *values: SSAValue) -> None:
    """Replaces an op, and erases at once what only it used, since the next match counts uses."""
    producers = [operand.owner for operand in op.operands]
    rewriter.replace(op, (), values)
    erase_dead_producers(producers)


def made_by(value: SSAValue | None, name: str, /, **args: object) -> AtenOp | None:
    """Returns the op whose first result is `value`, if it is `aten.<name>` with `args`.

    An argument that is given as None must be absent.
    """
    if value is None:
        return None
    op = value.owner
    if not isinstance(op, AtenOp) or op.name != f"aten.{name}" or op.results[0] is not value:
        return None
    return op if all(op.arg(key) == wanted for key, wanted in args.items()) else None


def only_use_of(value: SSAValue | None, name: str, /, **args: object) -> AtenOp | None:
    """Returns what `made_by` does if the value has one use, so that its op goes with the user."""
    return made_by(value, name, **args) if value is not None and value.has_one_use() else None


def input_of(op: Operation | None) -> SSAValue | None:
    return op.operands[0] if op and op.operands else None


def through(value: SSAValue | None, name: str, /, **args: object) -> SSAValue | None:
    """Returns `x` if the value is `aten.<name>(x, ...)` and has one use."""
    return input_of(only_use_of(value, name, **args))


def both_orders(op: Operation | None) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Yields the operands of a `mul`, or of an `add` without `alpha`, in both orders."""
    if op is not None and is_binary(op):
        left, right = op.operands
        yield left, right
        yield right, left


def is_binary(op: Operation) -> bool:
    """Returns whether an op has two tensors as operands, and scales neither by `alpha`."""
    return len(op.operands) == 2 and "alpha" not in op.attributes


def users(value: SSAValue, name: str) -> Sequence[AtenOp]:
    """Returns the `aten.<name>` ops that read a value."""
    ops = (use.operation for use in value.uses)
    return [op for op in ops if isinstance(op, AtenOp) and op.name == f"aten.{name}"]


def can_merge(
    earlier: Operation, later: Operation, blocks: Callable[[Operation], bool], limit: int = 32
) -> bool:
    """Returns whether two ops may become one.

    No op between them may be one that `blocks` it, and there may be at most `limit` ops between
    them. Over a longer distance the operands would stay alive for too long.
    """
    op = earlier.next_op
    for _ in range(limit):
        if op is None or op is later or blocks(op):
            break
        op = op.next_op
    return op is later


def is_near(earlier: Operation, later: Operation) -> bool:
    """Returns whether two ops are close together, with only computation between them.

    Work that stands before a collective's wait was put there to hide the collective, so it must
    stay.
    """
    return can_merge(earlier, later, lambda op: not isinstance(op, AtenOp | LoadOp), limit=12)
