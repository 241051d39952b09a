"""Gathering a value again for the backward phase, so that the forward's copy can be freed."""

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.origin import ORIGIN, Phase, origin_of, set_origin
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.transitions import are_apart
from shardir.dialects.dist.types import layout_of
from shardir.passes.sharding.views import is_view


def is_gather(op: object) -> bool:
    """Returns whether an op is a reshard that gives each rank more, as ZeRO 3's do."""
    if not isinstance(op, ReshardOp):
        return False
    source = layout_of(op.operands[0])
    target = layout_of(op.results[0])
    if source.partial or are_apart(source, target):
        return False
    return target.largest_shard > source.largest_shard


def is_gathered(value: SSAValue) -> bool:
    """Returns whether a value is the result of a gather, or a view of one."""
    while isinstance(value, OpResult) and is_view(value.op):
        value = value.op.operands[0]
    return is_gather(value.owner)


def copy_into_backward(op: Operation, operands: list[SSAValue], before: Operation) -> Operation:
    """Inserts a copy of a forward op that belongs to the backward phase, and returns it."""
    copy = copy_of(op, operands)
    set_origin(copy, origin_of(op)._replace(phase=Phase.BACKWARD))
    return Builder(before, like=op).insert(copy)


class Regatherer:
    """Repeats gathers and their views before one op, each once."""

    def __init__(self, before: Operation) -> None:
        self.before = before
        self.copies: dict[object, SSAValue] = {}

    def again(self, value: SSAValue) -> SSAValue:
        """Returns a new copy of a gathered value. Any other value is returned as it is."""
        if not isinstance(value, OpResult) or not is_gathered(value):
            return value
        op = value.op
        source = self.again(op.operands[0])
        arguments = (item for item in op.attributes.items() if item[0] != ORIGIN)
        computation = op.name, source, value.type, *arguments
        if computation not in self.copies:
            self.copies[computation] = copy_into_backward(op, [source], self.before).results[0]
        return self.copies[computation]
