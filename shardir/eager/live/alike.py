"""The fast path for most of an optimizer's ops: those on tensors that are split alike.

The operands may be single tensors or the lists of a `foreach` op.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.on_shards import Placed, call_on_shards
from shardir.eager.live.op_call import OpCall, Operand
from shardir.eager.live.pointwise import is_pointwise
from shardir.eager.live.storage import Ref, Write
from shardir.frontend.tracing.tape import aten, named, substitute
from shardir.interop.private import kernels
from shardir.interop.private.op_schemas import schema_of
from shardir.runtime.shards import ByRank, Shards


def run_alike(call: OpCall) -> Any:
    """Calls the op once on each rank's shards. Returns `NotImplemented` if that is not enough."""
    if call.op is aten._foreach_norm.Scalar:
        return _norms(**named(call.op, call.args, call.kwargs))
    is_unscale = call.op is aten._amp_foreach_non_finite_check_and_unscale_.default
    if not (is_unscale or is_pointwise(call.op)) or "device" in call.kwargs:
        return NotImplemented
    likes = _common_shards(call)
    if likes is None:
        return NotImplemented
    if call.written and not (isinstance(call.written[0], Ref) and call.written[0] is call.refs[0]):
        return NotImplemented
    world = likes[0].world
    if is_unscale:
        _unscale(call, likes[0])
        return _note_writes(call)
    results = call_on_shards(call, world, Ref, lambda ref: Placed(ref.storage.best.tensors))
    if call.written:
        return _note_writes(call)
    shards = [Shards(world, like.layout, own) for like, own in zip(likes, results, strict=True)]
    return shards[0] if schema_of(call.op).returns == ("Tensor",) else shards


def _unscale(call: OpCall, like: Shards) -> None:
    """Runs `GradScaler`'s kernel, whose flag must tell of an infinity on any rank. Collective."""
    gradients, found_inf, inverse_scale = call.args
    flag = Shards.cut_from(
        found_inf, like.world, Layout.replicated(like.layout.mesh, found_inf.shape)
    )
    flags = flag.clone().tensors
    own = OpCall(call.op, [gradients, Placed(flags), inverse_scale], {})
    call_on_shards(own, like.world, Ref, lambda ref: Placed(ref.storage.best.tensors))
    found_inf.copy_(_over_ranks(like, flags, "max"))


def _common_shards(call: OpCall) -> list[Shards] | None:
    """Returns, for each position of the call's lists, shards that all operands there are split
    like.

    A call without lists has one position. Returns None if operands differ, or if an ordinary one is
    not a scalar.
    """
    if len(schema_of(call.op).returns) > 1:
        return None
    if not all(_is_plain(x) if isinstance(x, Ref) else x.ndim == 0 for x in call.operands):
        return None
    lists = [arg for arg in call.args if type(arg) is list and arg and isinstance(arg[0], Operand)]
    if lists and sum(map(len, lists)) != len(call.refs):
        return None
    positions = zip(*lists, strict=True) if lists else [call.refs]
    likes = []
    for first, *others in positions:
        if not all(isinstance(item, Ref) for item in (first, *others)):
            return None
        like = first.storage.best
        for other in others:
            shards = other.storage.best
            if shards.layout != like.layout or not shards.lies_beside(like):
                return None
        likes.append(like)
    return likes if all(like.world is likes[0].world for like in likes) else None


def _is_plain(ref: Ref) -> bool:
    """Returns whether a ref is exactly its storage's shards, with no view, cast or master weight.

    A scalar does not count, since a rank of another stage has `tensor([])` in its place.
    """
    copies = ref.storage.copies
    has_one_copy = len(copies) == 1 and copies[0].dtype == ref.meta.dtype
    return has_one_copy and not ref.views and bool(ref.meta.shape)


def _note_writes(call: OpCall) -> None:
    """Tells each written storage that the kernel has changed its shards in place."""
    name = schema_of(call.op).name
    write = Write(name, substitute([call.args, call.kwargs], Ref, lambda _: None), call.overwrites)
    for storage in call.written_storages:
        storage.write(storage.best, write)


def _norms(self: Sequence[Any], ord: float, dtype: torch.dtype | None) -> Any:
    """Runs `_foreach_norm` with one all-reduce for all tensors, or returns `NotImplemented`.

    The parameters are named as in the op's schema.
    """
    if not ord > 0 or not all(isinstance(ref, Ref) and not ref.views for ref in self):
        return NotImplemented
    parts = [ref.storage.copy_for() for ref in self]
    dtypes = {dtype or ref.meta.dtype for ref in self}
    are_together = all(part.lies_beside(parts[0]) for part in parts)
    if len(dtypes) > 1 or parts[0].dtype.is_complex or not are_together:
        return NotImplemented
    result = dtypes.pop()
    world = parts[0].world
    wide = torch.promote_types(result, torch.float32)
    if all(part.is_replicated for part in parts):
        wholes = [part.first for part in parts]
        return [norm.to(result) for norm in kernels.foreach_norm(wholes, ord, dtype=wide)]
    shards = [(part.layout, part.tensors) for part in parts]
    (local,) = world.map(partial(_local_norms, shards, ord, wide))
    total = _over_ranks(parts[0], local, "max" if math.isinf(ord) else "sum")
    return list((total if math.isinf(ord) else total ** (1 / ord)).to(result).unbind())


def _local_norms(
    parts: Sequence[tuple[Layout, ByRank]], ord: float, dtype: torch.dtype, rank: int
) -> list[torch.Tensor]:
    """Returns a rank's terms of the norms, as one vector."""
    nothing = parts[0][1][rank].new_zeros(1, dtype=dtype)
    counted = [
        tensors[rank] if _counts_on(layout, tensors[rank], rank) else nothing
        for layout, tensors in parts
    ]
    norms = torch.stack(kernels.foreach_norm(counted, ord, dtype=dtype))
    return [norms if math.isinf(ord) else norms**ord]


def _counts_on(layout: Layout, shard: torch.Tensor, rank: int) -> bool:
    """Returns whether a rank's shard counts towards a sum. Of its replicas, only the first does."""
    coords = layout.mesh.coords(rank)
    return not any(coords[axis.name] for axis in layout.replica_axes) and shard.numel() > 0


def _over_ranks(like: Shards, values: ByRank, reduction: Any) -> torch.Tensor:
    """Returns the reduction over the whole mesh of one value for each local rank. Collective."""
    mesh = like.layout.mesh
    axes = (axis for axis in mesh.axes if axis.size > 1)
    shape = values[like.world.ranks[0]].shape
    layout = Layout.replicated(mesh, shape).with_partial(axes, reduction)
    terms = Shards(like.world, layout, values, f"the {reduction} over a list of tensors")
    return terms.reduced().first
