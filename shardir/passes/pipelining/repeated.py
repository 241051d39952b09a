"""The ops outside the loop that each stage function runs again, in place of taking their results as arguments."""

from collections.abc import Sequence

from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of
from shardir.passes.pipelining.boundary import Boundary
from shardir.passes.pipelining.outline import is_crossing
from shardir.passes.pipelining.placement import producers
from shardir.passes.sharding.casts import is_state_cast
from shardir.passes.sharding.views import is_view


def repeated_in_each_call(ops: Sequence[Operation], boundary: Boundary) -> set[Operation]:
    """Loads and views of state, which cost nothing, and ZeRO 3's gathers with the ops around them.

    A weight that was gathered before the loop would stay in memory until the loop ends, which defeats ZeRO 3.
    """
    repeated, gathered = set[Operation](), set[Operation]()
    for op in ops:
        if op in boundary.loop or not op.results or op.results[0] in boundary.entries or is_crossing(op):
            continue
        is_pure = isinstance(op, AtenOp) and not op.is_random
        gathers_state = _is_zero_gather(op) and op.operands[0].owner in repeated
        if gathers_state or (is_pure and gathered.intersection(producers(op))):
            gathered.add(op)
        views_state = is_view(op) and op.operands[0].owner in repeated
        casts_shard = _is_gathered_cast(op) and op.operands[0].owner in repeated
        if op in gathered or isinstance(op, LoadOp) or views_state or casts_shard:
            repeated.add(op)
    return repeated


def _is_gathered_cast(op: Operation) -> bool:
    return is_state_cast(op) and all(_is_zero_gather(use.operation) for use in op.results[0].uses)


def _is_zero_gather(op: Operation) -> bool:
    if not isinstance(op, ReshardOp):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    return any(axis.has_role(AxisRole.ZERO) for axis in set(source.split_axes) - set(target.split_axes))
