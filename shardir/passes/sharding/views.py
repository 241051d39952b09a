"""Recognising views, which cost no memory, and which a reshard may move across."""

import math

from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of


def is_view(op: object) -> bool:
    """Returns whether an op is a view with one operand and one result."""
    if not isinstance(op, AtenOp) or not op.definition.view:
        return False
    return len(op.results) == len(op.operands) == 1


def is_relabeling(op: Operation) -> bool:
    """Returns whether an op is a view that shows each element once, as a reshape does."""
    if not is_view(op):
        return False
    return math.prod(tensor_of(op.results[0]).shape) == math.prod(tensor_of(op.operands[0]).shape)
