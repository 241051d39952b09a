"""Scaling a weight for fp8 on the shard that ZeRO 3 stores, so that it is gathered in fp8."""

from collections.abc import Container, Iterable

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
    chains = (ops for ops in fp8_weights(function).values() if _reads_only(ops, sharded))
    for op in dict.fromkeys(op for ops in chains for op in ops):
        if isinstance(op, AtenOp):
            _follow_operands(op)


def fp8_weights(function: FuncOp) -> dict[SSAValue, list[Operation]]:
    """Returns the casts to fp8 that follow from state alone, each with all its ops in order."""
    narrowed = (op.results[0] for op in function.body.block.ops if narrows(op))
    casts = [value for value in narrowed if tensor_of(value).dtype.startswith("f8")]
    weights = weight_values(function) if casts else ()
    return {value: list(_ops_behind(value, {})) for value in casts if value in weights}


def _ops_behind(value: SSAValue, found: dict[Operation, None]) -> dict[Operation, None]:
    """Adds the ops that a value depends on to an ordered set, each after those that it reads."""
    if isinstance(op := value.owner, Operation) and op not in found:
        for operand in op.operands:
            _ops_behind(operand, found)
        found[op] = None
    return found


def _reads_only(ops: Iterable[Operation], states: Container[str]) -> bool:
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
