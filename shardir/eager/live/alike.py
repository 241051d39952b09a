"""The quick way for what an optimizer does most: ops on tensors that are split alike, singly or in lists."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.call import LiveCall
from shardir.eager.live.pointwise import is_pointwise
from shardir.eager.live.storage import Ref, Write
from shardir.frontend.tracing.tape import aten, named, substitute
from shardir.interop.private import kernels
from shardir.interop.private.tracing import schema_of
from shardir.runtime.shards import Shards


def run_alike(call: LiveCall) -> Any:
    """`NotImplemented` if the call needs more than one kernel call on each rank's shards as they are."""
    if call.op is aten._foreach_norm.Scalar:
        return _norms(**named(call.op, call.args, call.kwargs))
    is_unscale = call.op is aten._amp_foreach_non_finite_check_and_unscale_.default
    if (
        not (is_unscale or is_pointwise(call.op))
        or "device" in call.kwargs
        or (likes := _common_shards(call)) is None
    ):
        return NotImplemented
    if call.written and not (isinstance(call.written[0], Ref) and call.written[0] is call.refs[0]):
        return NotImplemented
    world = likes[0].world
    by_rank = []
    for rank in world.ranks:
        args, kwargs = substitute(
            [call.args, call.kwargs], Ref, lambda ref, rank=rank: ref.storage.best.tensors[rank]
        )
        by_rank.append(call.op(*args, **kwargs))
    if is_unscale:
        call.args[1].copy_(_over_ranks(likes[0], [call.args[1]] * len(by_rank), "max"))
    if call.written:
        return _note_writes(call)
    if schema_of(call.op).returns == ("Tensor",):
        return Shards.of(world, likes[0].layout, by_rank)
    return [
        Shards.of(world, like.layout, row)
        for like, row in zip(likes, zip(*by_rank, strict=True), strict=True)
    ]


def _common_shards(call: LiveCall) -> list[Shards] | None:
    """For each position of the call's lists, or for its one position, shards that all operands there are like."""
    returns = schema_of(call.op).returns
    if len(returns) > 1 or not all(
        _is_plain(x) if isinstance(x, Ref) else x.ndim == 0 for x in call.operands
    ):
        return None
    lists = [
        item
        for item in call.args
        if type(item) is list and item and isinstance(item[0], Ref | torch.Tensor)
    ]
    if lists and sum(map(len, lists)) != len(call.refs):
        return None
    likes = []
    for first, *others in zip(*lists, strict=True) if lists else [call.refs]:
        if not all(isinstance(item, Ref) for item in (first, *others)):
            return None
        like = first.storage.best
        if any(
            other.storage.best.layout != like.layout or not other.storage.best.lies_beside(like)
            for other in others
        ):
            return None
        likes.append(like)
    return likes if all(like.world is likes[0].world for like in likes) else None


def _is_plain(ref: Ref) -> bool:
    """Whether a ref is just its storage's shards. A scalar's are not, on the ranks that lack it."""
    copies = ref.storage.copies
    return (
        not ref.views
        and bool(ref.meta.shape)
        and len(copies) == 1
        and copies[0].dtype == ref.meta.dtype
    )


def _note_writes(call: LiveCall) -> None:
    name = schema_of(call.op).name
    write = Write(name, substitute([call.args, call.kwargs], Ref, lambda _: None), call.overwrites)
    for storage in call.written_storages:
        storage.write(storage.best, write)


def _norms(self: Sequence[Any], ord: float, dtype: torch.dtype | None) -> Any:
    """The norms of all gradients take one all-reduce."""
    if not ord > 0 or not all(isinstance(ref, Ref) and not ref.views for ref in self):
        return NotImplemented
    parts = [ref.storage.copy_for() for ref in self]
    dtypes = {dtype or ref.meta.dtype for ref in self}
    if (
        len(dtypes) > 1
        or parts[0].dtype.is_complex
        or not all(part.lies_beside(parts[0]) for part in parts)
    ):
        return NotImplemented
    result, world = dtypes.pop(), parts[0].world
    wide = torch.promote_types(result, torch.float32)
    if all(part.is_replicated for part in parts):
        return [
            norm.to(result)
            for norm in kernels.foreach_norm([part.first for part in parts], ord, dtype=wide)
        ]
    nothing = torch.zeros(1, device=world.device, dtype=wide)
    local = []
    for rank in world.ranks:
        counted = [part.tensors[rank] if _counts_on(part, rank) else nothing for part in parts]
        norms = torch.stack(kernels.foreach_norm(counted, ord, dtype=wide))
        local.append(norms if math.isinf(ord) else norms**ord)
    total = _over_ranks(parts[0], local, "max" if math.isinf(ord) else "sum")
    return list((total if math.isinf(ord) else total ** (1 / ord)).to(result).unbind())


def _counts_on(shards: Shards, rank: int) -> bool:
    """Of the ranks that hold the same shard, only the first counts."""
    coords = shards.layout.mesh.coords(rank)
    return shards.tensors[rank].numel() > 0 and not any(
        coords[axis.name] for axis in shards.layout.replica_axes
    )


def _over_ranks(like: Shards, values: Sequence[torch.Tensor], reduction: Any) -> torch.Tensor:
    mesh = like.layout.mesh
    layout = Layout.replicated(mesh, values[0].shape).with_partial(
        (a for a in mesh.axes if a.size > 1), reduction
    )
    own = (value.to(like.world.device, copy=True) for value in values)
    return (
        Shards.of(like.world, layout, own, f"the {reduction} over a list of tensors")
        .reduced()
        .first
    )
