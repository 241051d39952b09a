"""Finds the ops before the loop that each stage function should run again for itself.

The function then does not take their results as arguments, so these need not stay alive.
"""

from collections.abc import Sequence

from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of
from shardir.passes.dataflow import producers
from shardir.passes.pipelining.boundary import Boundary
from shardir.passes.pipelining.tasks import is_crossing
from shardir.passes.sharding.casts import is_state_cast
from shardir.passes.sharding.views import is_view
from shardir.passes.training.unpacking import unpacked_values


def repeated_in_each_call(ops: Sequence[Operation], boundary: Boundary) -> set[Operation]:
    """Returns the ops outside the loop that the stage functions get their own copies of.

    They are loads and views of state, which cost nothing, and ZeRO 3's gathers with the ops around
    them. A weight that was gathered before the loop would stay in memory until the loop ends, which
    defeats ZeRO 3. The same goes for one that was dequantized there.
    """
    repeated = set[Operation]()
    gathered = set[Operation]()
    unpacked = unpacked_values(ops)
    for op in ops:
        if op in boundary.loop or not op.results:
            continue
        if op.results[0] in boundary.entries or is_crossing(op):
            continue
        is_pure = isinstance(op, AtenOp) and not op.is_random
        gathers_state = _is_zero_gather(op) and op.operands[0].owner in repeated
        unpacks_state = op.results[0] in unpacked and is_pure
        if gathers_state or unpacks_state or (is_pure and gathered.intersection(producers(op))):
            gathered.add(op)
        views_state = is_view(op) and op.operands[0].owner in repeated
        casts_shard = _is_gathered_cast(op) and op.operands[0].owner in repeated
        if op in gathered or isinstance(op, LoadOp) or views_state or casts_shard:
            repeated.add(op)
    return repeated


def _is_gathered_cast(op: Operation) -> bool:
    """Returns whether an op casts a state's shard, only for ZeRO to gather it."""
    return is_state_cast(op) and all(_is_zero_gather(use.operation) for use in op.results[0].uses)


def _is_zero_gather(op: Operation) -> bool:
    if not isinstance(op, ReshardOp):
        return False
    source = layout_of(op.operands[0])
    target = layout_of(op.results[0])
    gathered = set(source.split_axes) - set(target.split_axes)
    return any(axis.has_role(AxisRole.ZERO) for axis in gathered)
