"""Recognising the casts around a collective that travels in a narrower type.

They move with the collective. Otherwise the cast back would wait for it at once.
"""

from xdsl.ir import Operation

from shardir.dialects.annotations import LOSSY
from shardir.dialects.dist.collectives import CollectiveOp


def is_transport_cast(op: Operation) -> bool:
    """Returns whether an op is a lossy cast, or casts what collectives have made of one."""
    if op.name != "aten.to":
        return False
    if LOSSY.get(op, False):
        return True
    source = first = op.operands[0].owner
    while isinstance(source, CollectiveOp):
        source = source.operands[0].owner
    return source is not first and isinstance(source, Operation) and LOSSY.get(source, False)
