"""Gives a layer of experts that `torch.utils.checkpoint` runs twice the same `ids` both times.

Both runs then share one route.
"""

from collections.abc import Hashable, Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.experts import IDS_POSITIONS, ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.training.repeating import is_repeatable


def share_repeated_ids(ops: Sequence[Operation], expert_ops: Sequence[AtenOp]) -> None:
    """Makes each of `expert_ops` read the first `ids` that were computed just as its own are."""
    if len({ids_of(op) for op in expert_ops}) < 2:
        return
    firsts = _first_equals(ops)
    first_read: dict[SSAValue, SSAValue] = {}
    for op in expert_ops:
        ids = ids_of(op)
        op.operands[IDS_POSITIONS[op.name]] = first_read.setdefault(firsts.get(ids, ids), ids)


def _first_equals(ops: Sequence[Operation]) -> dict[SSAValue, SSAValue]:
    """Returns for each value the first one that the same ops make from the same inputs.

    Phases and layouts make no difference.
    """
    firsts: dict[SSAValue, SSAValue] = {}
    seen: dict[Hashable, Operation] = {}
    for op in ops:
        if isinstance(op, ReshardOp):
            firsts[op.results[0]] = firsts.get(op.operands[0], op.operands[0])
        elif is_repeatable(op) or isinstance(op, LoadOp):
            operands = tuple(firsts.get(operand, operand) for operand in op.operands)
            attributes = tuple(item for item in op.attributes.items() if item[0] != ORIGIN)
            types = tuple(tensor_of(result)._replace(layout=None) for result in op.results)
            first = seen.setdefault((op.name, operands, attributes, types), op)
            firsts.update(zip(op.results, first.results, strict=True))
    return firsts
