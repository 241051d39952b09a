"""Global ops as the dense ops of one rank, on one microbatch."""

import math
from collections.abc import Sequence
from functools import cache

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from shardir.dialects.annotations import LAYOUTS, MICROBATCH, STREAM
from shardir.dialects.aten.local import Shard
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.layout import Layout, Reduction
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords
from shardir.dialects.dist.microbatches import is_split_by_microbatch
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, is_float, is_tensor, layout_of, tensor_of, tensor_type
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.sizes import GuardedSizes
from shardir.passes.dead_code import erase_dead_ops


class Localizer:
    """Appends the local form of ops to a block."""

    def __init__(self, coords: Coords, assume: GuardedSizes, block: Block | None = None) -> None:
        self.coords, self.assume = coords, assume
        self.block = block or Block()
        self.values: dict[SSAValue, SSAValue] = {}
        self._dense: dict[Tensor, Attribute] = {}

    def holds(self, value: SSAValue) -> bool:
        return not is_tensor(value) or layout_of(value).holds(self.coords)

    def dense(self, of: SSAValue | Attribute) -> Attribute:
        if not is_tensor(of):
            return of.type if isinstance(of, SSAValue) else of
        if (dense := self._dense.get(tensor := tensor_of(of))) is None:
            dense = self._dense[tensor] = tensor_type(layout_of(of).held_shape(self.coords), tensor.dtype)
        return dense

    def argument(self, value: SSAValue) -> SSAValue:
        """A new argument of the block, for this rank's part of `value`."""
        argument = self.block.insert_arg(self.dense(value), len(self.block.args))
        argument.name_hint = value.name_hint
        return argument

    def local(self, value: SSAValue) -> SSAValue:
        """This rank's part of a value, which is an empty tensor if the value lies on other ranks."""
        if value not in self.values:
            self.values[value] = Builder(self.block).op("full", [], [self.dense(value)], fill_value=0)[0]
        return self.values[value]

    def emit(self, op: Operation) -> None:
        if isinstance(op, ReshardOp):
            raise error_at(op, "dist.reshard has no local form; run lower-reshard first")
        if not (
            op.runs_on(self.coords) if isinstance(op, CollectiveOp) else any(map(self.holds, op.results or op.operands))
        ):
            return
        builder = Builder(self.block, like=op)
        operands = [self.local(operand) for operand in op.operands if self.holds(operand)]
        results = [result for result in op.results if self.holds(result)]
        types = [self.dense(result) for result in results]
        made = self._specialized(op, builder, operands, types) if isinstance(op, AtenOp) else None
        if made is None:
            copy = op.create(operands=operands, result_types=types, attributes=op.attributes | self._globals(op))
            made = builder.insert(copy).results
        for emitted in builder.emitted:
            if isinstance(emitted, AtenOp) and emitted.is_random:
                emitted.attributes |= _random_stream(layout_of(op.results[0]), self.coords)
        for result, local in zip(results, made, strict=True):
            self.values[result] = local
            local.name_hint = local.name_hint or result.name_hint

    def drop_unused(self) -> None:
        """Drops what only other ranks use."""
        erase_dead_ops(self.block)

    def _globals(self, op: Operation) -> dict[str, Attribute]:
        """What an op that has no rule still needs to know of the whole program."""
        if isinstance(op, RuledOp):
            return {}
        types = (*op.operand_types, *op.result_types)
        in_loop = any(is_split_by_microbatch(layout_of(type_)) for type_ in types if is_tensor(type_))
        return {LAYOUTS.name: ArrayAttr(types)} | (
            {MICROBATCH.name: to_attr(self.coords[MICROBATCH_AXIS])} if in_loop else {}
        )

    def _specialized(
        self, op: AtenOp, builder: Builder, operands: Sequence[SSAValue], types: Sequence[Attribute]
    ) -> Sequence[SSAValue] | None:
        """The results of an op that does not simply run on its shards."""
        if not any(layout_of(value).split_axes for value in (*op.tensors, *op.results)):
            return None
        if op.definition.local is None and not any(map(self._is_empty, (*operands, *types))):
            return None
        assignment = assignment_for(op)
        split = (factor for dim in assignment.splits for factor in dim if factor.axes)
        if any(self.assume.is_empty(factor.local_size(self.coords)) for factor in split):
            fills = (_identity(assignment.rule.reduction or "sum", tensor_of(type_).dtype) for type_ in types)
            return [builder.op("full", [], [t], fill_value=fill)[0] for t, fill in zip(types, fills, strict=True)]
        if op.definition.local is None:
            return None
        results = op.definition.local(Shard(op, assignment, self.coords, builder, operands, types, self.assume))
        return [results] if isinstance(results, SSAValue) else results

    def _is_empty(self, local: SSAValue | Attribute) -> bool:
        return any(map(self.assume.is_empty, tensor_of(local).shape))


@cache
def _identity(reduction: Reduction, dtype: str) -> float:
    """The value that a rank with nothing to reduce contributes."""
    if reduction == "sum":
        return 0
    if is_float(dtype):
        return math.inf if reduction == "min" else -math.inf
    bits = 1 if dtype == "i1" else 8 * ITEM_SIZES[dtype]
    low = 0 if dtype == "i1" or dtype.startswith("u") else -(1 << (bits - 1))
    return low + (1 << bits) - 1 if reduction == "min" else low


def _random_stream(layout: Layout, coords: Coords) -> dict[str, Attribute]:
    """A random op's `stream`. One that is not split over the microbatches gets the same numbers in all of them."""
    stream = {STREAM.name: to_attr(_stream(layout, coords))}
    is_shared = any(axis.name == MICROBATCH_AXIS and axis.size > 1 for axis in layout.replica_axes)
    return stream | {MICROBATCH.name: to_attr(0)} if is_shared else stream


def _stream(layout: Layout, coords: Coords) -> int:
    """A number for this rank's shard, made from the axes that split it and its coordinates. Replicas get the same."""
    stream = 0
    for axis in layout.mesh.axes:
        if axis.name != MICROBATCH_AXIS and axis.size > 1:
            stream = stream * (axis.size + 1) + (0 if axis in layout.replica_axes else coords[axis.name] + 1)
    return stream
