"""Converts ops on global tensors into those that one rank runs on its shards.

A shard's type is dense: a plain `tensor<...>` with the local shape, and no layout.
"""

import math
from collections.abc import Sequence
from functools import cache

from xdsl.dialects.builtin import ArrayAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from shardir.dialects.annotations import LAYOUTS, MICROBATCH, STREAM
from shardir.dialects.aten.local import Shard
from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.base import BaseOp
from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.layout import Layout, Reduction, Shape
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords
from shardir.dialects.dist.microbatches import is_split_by_microbatch
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import (
    ITEM_SIZES,
    Tensor,
    is_float,
    is_tensor,
    layout_of,
    tensor_of,
    tensor_type,
)
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.sizes import GuardedSizes
from shardir.passes.dead_code import erase_dead_ops


class Localizer:
    """Appends the local form of ops to a block, for the rank and microbatch at `coords`.

    `assume` answers questions about symbolic sizes, and records each answer as a guard.
    """

    def __init__(self, coords: Coords, assume: GuardedSizes, block: Block | None = None) -> None:
        self.coords = coords
        self.assume = assume
        self.block = block or Block()
        self.values: dict[SSAValue, SSAValue] = {}
        """The local value for each global one."""
        self._dense: dict[Tensor, Attribute] = {}

    def holds(self, value: SSAValue) -> bool:
        """Returns whether this rank has a part of a value. It has none of another stage's."""
        return not is_tensor(value) or layout_of(value).holds(self.coords)

    def dense(self, of: SSAValue | Attribute) -> Attribute:
        """Returns the type of this rank's part of a global value or type."""
        if not is_tensor(of):
            return of.type if isinstance(of, SSAValue) else of
        tensor = tensor_of(of)
        dense = self._dense.get(tensor)
        if dense is None:
            dense = tensor_type(layout_of(of).held_shape(self.coords), tensor.dtype)
            self._dense[tensor] = dense
        return dense

    def argument(self, value: SSAValue) -> SSAValue:
        """Adds an argument to the block, for this rank's part of `value`."""
        argument = self.block.insert_arg(self.dense(value), len(self.block.args))
        argument.name_hint = value.name_hint
        return argument

    def take_arguments_of(self, function: FuncOp) -> None:
        """Gives the block the local form of a function's arguments."""
        self.values |= {arg: self.argument(arg) for arg in function.args}

    def builder_after(self, local: SSAValue) -> Builder:
        """Returns a builder that emits right after the op that makes `local`, or at the end."""
        maker = local.owner if isinstance(local.owner, Operation) else None
        following = maker.next_op if maker else None
        return Builder(following or self.block, like=maker)

    def local(self, value: SSAValue) -> SSAValue:
        """Returns this rank's part of a value, or an empty tensor if it lies on other ranks."""
        if value not in self.values:
            (empty,) = Builder(self.block).op("full", [], [self.dense(value)], fill_value=0)
            self.values[value] = empty
        return self.values[value]

    def emit(self, op: Operation) -> None:
        """Appends what this rank runs for a global op, which may be nothing."""
        if isinstance(op, ReshardOp):
            raise error_at(op, "dist.reshard has no local form; run lower-reshard first")
        if not isinstance(op, BaseOp):
            raise error_at(op, f"{op.name} has no local form; run inline first")
        if not self._runs_here(op):
            return
        builder = Builder(self.block, like=op)
        operands = [self.local(operand) for operand in op.operands if self.holds(operand)]
        results = [result for result in op.results if self.holds(result)]
        types = [self.dense(result) for result in results]
        made = self._specialized(op, builder, operands, types) if isinstance(op, AtenOp) else None
        if made is None:
            copy = copy_of(op, operands, types)
            copy.attributes |= self._global_attributes(op)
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

    def _runs_here(self, op: Operation) -> bool:
        if isinstance(op, CollectiveOp):
            return op.runs_on(self.coords)
        values = op.results or op.operands
        return not values or any(map(self.holds, values))

    def _global_attributes(self, op: Operation) -> dict[str, Attribute]:
        """Returns what an op without a rule, such as a collective, must know of its global form."""
        if isinstance(op, RuledOp):
            return {}
        types = (*op.operand_types, *op.result_types)
        attributes: dict[str, Attribute] = {LAYOUTS.name: ArrayAttr(types)}
        if any(is_split_by_microbatch(layout_of(type_)) for type_ in types if is_tensor(type_)):
            attributes[MICROBATCH.name] = to_attr(self.coords[MICROBATCH_AXIS])
        return attributes

    def _specialized(
        self, op: AtenOp, builder: Builder, operands: Sequence[SSAValue], types: Sequence[Attribute]
    ) -> Sequence[SSAValue] | None:
        """Emits an op that cannot simply run on its shards. Returns None for one that can.

        The first kind has a local lowering, which adapts its arguments, or an empty shard.
        """
        is_split = any(layout_of(value).split_axes for value in (*op.tensors, *op.results))
        if not is_split and not isinstance(op, MapOp):  # which no kernel runs as it is
            return None
        if op.definition.local is None and not any(map(self._is_empty, (*operands, *types))):
            return None
        assignment = assignment_for(op)
        split = (factor for dim in assignment.splits for factor in dim if factor.axes)
        if any(self.assume.is_empty(factor.local_size(self.coords)) for factor in split):
            reduction = assignment.rule.reduction or "sum"
            return [_neutral_tensor(builder, type_, reduction) for type_ in types]
        if op.definition.local is None:
            return None
        shard = Shard(op, assignment, self.coords, builder, operands, types, self.assume)
        results = op.definition.local(shard)
        return [results] if isinstance(results, SSAValue) else results

    def _is_empty(self, local: SSAValue | Attribute) -> bool:
        return any(map(self.assume.is_empty, tensor_of(local).shape))


def viewed(builder: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    """Returns a local value in `shape`, with a view only if it has another."""
    return value if tensor_of(value).shape == shape else builder.aten("view", value, shape=shape)


def _neutral_tensor(builder: Builder, type_: Attribute, reduction: Reduction) -> SSAValue:
    """Emits the result of a rank that has nothing to compute, which changes no reduction."""
    fill = _identity(reduction, tensor_of(type_).dtype)
    return builder.op("full", [], [type_], fill_value=fill)[0]


@cache
def _identity(reduction: Reduction, dtype: str) -> float:
    """Returns the identity element of a reduction in a dtype."""
    if reduction == "sum":
        return 0
    if is_float(dtype):
        return math.inf if reduction == "min" else -math.inf
    bits = 1 if dtype == "i1" else 8 * ITEM_SIZES[dtype]
    is_unsigned = dtype == "i1" or dtype.startswith("u")
    lowest = 0 if is_unsigned else -(1 << (bits - 1))
    highest = lowest + (1 << bits) - 1
    return highest if reduction == "min" else lowest


def _random_stream(layout: Layout, coords: Coords) -> dict[str, Attribute]:
    """Returns the attributes that choose the numbers of a random op with this result.

    An op that is not split over the microbatches gets the same numbers in all of them.
    """
    stream = {STREAM.name: to_attr(_stream(layout, coords))}
    is_shared = any(axis.name == MICROBATCH_AXIS and axis.size > 1 for axis in layout.replica_axes)
    return stream | {MICROBATCH.name: to_attr(0)} if is_shared else stream


def _stream(layout: Layout, coords: Coords) -> int:
    """Returns a number that names this rank's shard, and that exactly its replicas share.

    It has a digit for each axis: 0 if the axis holds replicas, and else the coordinate plus 1.
    """
    stream = 0
    for axis in layout.mesh.axes:
        if axis.name != MICROBATCH_AXIS and axis.size > 1:
            digit = 0 if axis in layout.replica_axes else coords[axis.name] + 1
            stream = stream * (axis.size + 1) + digit
    return stream
