"""What a compiled program sends, for tests that check that work was really split."""

from shardir.dialects.dist.collectives import CollectiveOp, RecvOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.module import steps_of
from shardir.passes.resharding import collectives_of


def ops_of(program):
    return [op for function in steps_of(program.module) for op in function.body.block.ops]


def names_in(program):
    return [op.name for op in ops_of(program)]


def gathered_shapes(program):
    """The global shape of each tensor that is all-gathered."""
    gathers = (op for op in ops_of(program) if op.name == "dist.all_gather")
    return [source.shape for op in gathers for source, _ in op.layouts]


def bytes_in(program):
    """What a busy rank sends in each op, summed."""
    total = 0
    for op in ops_of(program):
        if isinstance(op, ExchangeOp):
            total += op.sent_bytes
        elif isinstance(op, CollectiveOp) and not isinstance(op, RecvOp):
            item_size = ITEM_SIZES[op.changes[0][0].dtype]
            total += item_size * sum(step.traffic for step in collectives_of(op))
    return total
