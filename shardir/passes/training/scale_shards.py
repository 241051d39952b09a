"""Scaling a weight for fp8 on the shard that ZeRO 3 stores, so that it is gathered in fp8."""

from collections.abc import Container

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, with_layout
from shardir.passes.sharding.assignments import OperandInfo, choose
from shardir.passes.sharding.casts import narrows
from shardir.passes.sharding.classes import weight_values


def scale_shards(function: FuncOp, sharded: Container[str]) -> None:
    """Splits the ops between each `sharded` state and its casts to fp8 as the state is split."""
    ops = function.body.block.ops
    casts = [op for op in ops if narrows(op) and tensor_of(op.results[0]).dtype.startswith("f8")]
    if not casts:
        return
    weights = weight_values(function)
    scaling = set[Operation]()
    for cast in casts:
        if cast.results[0] in weights and _reads_only(behind := _ops_behind(cast), sharded):
            scaling |= behind
    for op in ops:
        if op in scaling and isinstance(op, AtenOp):
            _follow_operands(op)


def _ops_behind(last: Operation) -> set[Operation]:
    """Returns an op, and all that it depends on."""
    found = {last}
    pending = [last]
    while pending:
        new = {value.owner for value in pending.pop().operands} - found
        pending += (op for op in new if isinstance(op, Operation))
        found.update(pending)
    return found


def _reads_only(ops: set[Operation], states: Container[str]) -> bool:
    """Returns whether the ops are ATen's, but for loads of some of these states."""
    return all(
        op.symbol in states if isinstance(op, LoadOp) else isinstance(op, AtenOp) for op in ops
    )


def _follow_operands(op: AtenOp) -> None:
    """Gives an op's results the layouts that its operands lead to."""
    layouts = [_layout_read(value) for value in op.tensors]
    operands = tuple(OperandInfo(layout, layout.with_partial(())) for layout in layouts)
    no_preference = (None,) * len(op.results)
    way = choose(op.rule, layouts[0].mesh, operands, no_preference, False)
    for result, layout in zip(op.results, way.results, strict=True):
        set_type(result, with_layout(result, layout))


def _layout_read(value: SSAValue) -> Layout:
    return layout_of(value).without_stage()
