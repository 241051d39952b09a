"""Running pointwise ops directly on the shards.

They need no program, so their scalar arguments can change from step to step without a recompile.
"""

from functools import cache
from typing import Any

import torch

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Layout, Shape
from shardir.eager.live.on_shards import Placed, call_on_shards
from shardir.eager.live.op_call import OpCall, Operand
from shardir.eager.live.storage import Ref
from shardir.interop.private.op_schemas import OpOverload, find_op, schema_of
from shardir.runtime.shards import Shards

_FACTORIES = {"zeros_like", "ones_like", "full_like", "empty_like"}
_UNTAGGED = frozenset({"copy", "fill", "zero", "clone", "_to_copy", "isclose", *_FACTORIES})
"""Pointwise ops that may lack torch's tag."""


@cache
def is_pointwise(op: OpOverload) -> bool:
    """Returns whether an op is pointwise and not random, also in its in-place or `foreach` form."""
    schema = schema_of(op)
    name = schema.name.removeprefix("_foreach_").removesuffix("_")
    forms: list[OpOverload | None] = [op]
    if name not in ("max", "min"):  # which share their names with reductions
        forms += [find_op(f"aten.{name}"), find_op(f"aten.{name}.Tensor")]
    is_tagged = any(form and torch.Tag.pointwise in form.tags for form in forms)
    return (is_tagged or name in _UNTAGGED) and not schema.is_random


def pointwise_layout(call: OpCall) -> Layout | None:
    """Returns the layout in which `run_pointwise` can run a call, or None if it cannot.

    It is that of what the call writes, or else that of the most split operand of full size.
    """
    if not is_pointwise(call.op) or any(ref.views for ref in call.refs):
        return None
    shape = torch.broadcast_shapes(*map(_shape_of, call.operands))
    layouts = [call.copy_of(storage).layout for storage in call.written_storages or call.storages]
    if len(call.written) > 1:
        return None
    full = [layout for layout in layouts if layout.shape == shape]
    return min(full, key=lambda layout: (layout.largest_shard, not layout.at), default=None)


def run_pointwise(call: OpCall, layout: Layout) -> Any:
    """Reshards the operands to match `layout`, and calls the op on each rank's shards."""
    world = call.anchor.world
    placed = {id(operand): _placed(operand, call, layout) for operand in call.operands}

    def place(operand: Operand) -> Placed:
        return Placed(placed[id(operand)].tensors, len(_shape_of(operand)))

    by_position = call_on_shards(call, world, Operand, place, within=layout)
    if call.written:
        return call.commit(call.written_storages[0], placed[id(call.written[0])])
    results = [Shards(world, layout, tensors) for tensors in by_position]
    return results[0] if schema_of(call.op).returns == ("Tensor",) else results


def _placed(operand: Operand, call: OpCall, layout: Layout) -> Shards:
    """Returns an operand, split as the result is in every dim that it does not broadcast."""
    shape = _shape_of(operand)
    missing_dims = len(layout.dims) - len(shape)
    aligned = zip(shape, layout.dims[missing_dims:], strict=True)
    own = layout.with_dims(
        dim if algebra.size_of(dim) == size else algebra.whole(size) for size, dim in aligned
    )
    if isinstance(operand, Ref):
        return call.read(operand.storage).resharded(own)
    return Shards.cut_from(call.widened(operand), call.anchor.world, own)


def _shape_of(operand: Operand) -> Shape:
    return operand.meta.shape if isinstance(operand, Ref) else tuple(operand.shape)
