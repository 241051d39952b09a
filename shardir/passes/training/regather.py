"""Gathering a value again for the backward pass, so that the forward's larger copy need not stay alive."""

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.origin import Phase, origin_of, set_origin
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of
from shardir.passes.sharding.views import is_view


def is_gather(op: object) -> bool:
    """Whether an op is a reshard that gives each rank more, as ZeRO 3's and sequence parallelism's do."""
    if not isinstance(op, ReshardOp):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    return not source.partial and not are_apart(source, target) and target.largest_shard > source.largest_shard


def is_gathered(value: SSAValue) -> bool:
    """Whether a value is the result of a gather, or a view of one."""
    while isinstance(value, OpResult) and is_view(value.op):
        value = value.op.operands[0]
    return is_gather(value.owner)


def repeated(op: Operation, operands: list[SSAValue], before: Operation) -> Operation:
    """A copy of a forward op in the backward phase."""
    copy = op.create(operands=operands, result_types=op.result_types, attributes=dict(op.attributes))
    set_origin(copy, origin_of(op)._replace(phase=Phase.BACKWARD))
    return Builder(before, like=op).insert(copy)


class Regatherer:
    """Repeats gathers and their views before one op, each once."""

    def __init__(self, before: Operation) -> None:
        self.before = before
        self.copies: dict[object, SSAValue] = {}

    def again(self, value: SSAValue) -> SSAValue:
        """A new copy of a gathered value. Any other value is returned as it is."""
        if not isinstance(value, OpResult) or not is_gathered(value):
            return value
        op = value.op
        source = self.again(op.operands[0])
        key = op.name, source, value.type, *(item for item in op.attributes.items() if item[0] != "origin")
        if key not in self.copies:
            self.copies[key] = repeated(op, [source], self.before).results[0]
        return self.copies[key]
