"""Pointwise ops, which run on the shards as they are. They need no program, so their numbers may change freely."""

from functools import cache
from typing import Any

import torch

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Layout, Shape
from shardir.eager.live.call import LiveCall, Operand
from shardir.eager.live.storage import Ref
from shardir.frontend.tracing.tape import flat
from shardir.interop.private.tracing import OpOverload, find_op, schema_of
from shardir.runtime.shards import Shards

_UNTAGGED = frozenset(
    {
        "copy",
        "fill",
        "zero",
        "clone",
        "_to_copy",
        "zeros_like",
        "ones_like",
        "full_like",
        "empty_like",
        "isclose",
    }
)


@cache
def is_pointwise(op: OpOverload) -> bool:
    schema = schema_of(op)
    name = schema.name.removeprefix("_foreach_").removesuffix("_")
    forms = (op, find_op(f"aten.{name}"), find_op(f"aten.{name}.Tensor"))
    # `max` and `min` share their names with reductions.
    tagged = any(
        form and torch.Tag.pointwise in form.tags
        for form in forms[: 1 if name in ("max", "min") else 3]
    )
    return (tagged or name in _UNTAGGED) and not schema.is_random


def pointwise_layout(call: LiveCall) -> Layout | None:
    """The layout to run a call in: that of what it writes, or else that of the most split operand of full size."""
    if not is_pointwise(call.op) or any(ref.views for ref in call.refs):
        return None
    shape = torch.broadcast_shapes(*map(_shape_of, call.operands))
    layouts = [call.copy_of(storage).layout for storage in call.written_storages or call.storages]
    if len(call.written) > 1:
        return None
    full = [layout for layout in layouts if layout.shape == shape]
    return min(full, key=lambda layout: (layout.largest_shard, not layout.at), default=None)


def run_pointwise(call: LiveCall, layout: Layout) -> Any:
    world = call.anchor.world
    placed = {id(operand): _placed(operand, call, layout) for operand in call.operands}

    def on_rank(rank: int) -> Any:
        if layout.holds(layout.mesh.coords(rank)):
            return flat(call.run(lambda operand: placed[id(operand)].tensors[rank]))
        # A rank of another stage holds nothing, but must know the result's dtype.
        results = call.run(
            lambda operand: placed[id(operand)].first.new_ones([0] * len(_shape_of(operand)))
        )
        return [result if result is None else result.new_empty(0) for result in flat(results)]

    by_rank = list(map(on_rank, world.ranks))
    if call.written:
        return call.commit(call.written_storages[0], placed[id(call.written[0])])
    results = [Shards.of(world, layout, shards) for shards in zip(*by_rank, strict=True)]
    return results[0] if schema_of(call.op).returns == ("Tensor",) else results


def _placed(operand: Operand, call: LiveCall, layout: Layout) -> Shards:
    """An operand, split as the result is in every dim that it does not broadcast."""
    shape = _shape_of(operand)
    aligned = zip(shape, layout.dims[len(layout.dims) - len(shape) :], strict=True)
    own = layout.with_dims(
        dim if algebra.size_of(dim) == size else algebra.whole(size) for size, dim in aligned
    )
    if isinstance(operand, Ref):
        return call.read(operand.storage).resharded(own)
    return Shards.cut_from(call.widened(operand), call.anchor.world, own)


def _shape_of(operand: Operand) -> Shape:
    return operand.meta.shape if isinstance(operand, Ref) else tuple(operand.shape)
