"""Running an update kernel on shards, for an optimizer whose state is quantized in blocks.

A block is a run of elements of the flattened parameter that share one scale. If no rank's shard
cuts a block, then the shards' blocks are those of one device, and so is the result.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch

from shardir.comm.world import World
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout, Shape
from shardir.eager.live.operands import expect_same
from shardir.eager.live.storage import Ref, Storage, Write
from shardir.eager.live.tensor import LiveTensor, make_live, ref_of
from shardir.interop.quantized import rows_of_blocks
from shardir.runtime.shards import ByRank, Shards, shards_in

Kernel = Callable[[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]], object]
"""Updates a shard of a parameter in place, given those of its gradient and of its state.

Workers get it pickled, so it must hold no live tensor.
"""


def update_in_blocks(
    kernel: Kernel,
    parameter: torch.Tensor,
    gradient: torch.Tensor,
    state: Mapping[str, torch.Tensor],
    block: int,
    write: Write,
) -> None:
    """Calls `kernel` on each rank's whole blocks of a live parameter. Collective.

    The tensors of `state` become live, and stay split so. Each has an entry for every element of
    the parameter, or is flat with equally many for every block. It may have leading dims too.
    """
    storage = ref_of(parameter).storage
    world = storage.world
    layout = without_cut_blocks(storage.best.layout, block)
    if not isinstance(gradient, LiveTensor):
        expect_same(world, f"the gradient of {storage.best.name}", gradient)
    is_in_place = layout == storage.best.layout
    values = storage.best if is_in_place else storage.best.resharded(layout).clone()
    gradients = shards_in(gradient, layout, world).cast(values.dtype).contiguous()
    storages = {
        name: _placed(tensor, _state_layout(tuple(tensor.shape), layout, block), world)
        for name, tensor in state.items()
    }
    shards = {name: each.best.tensors for name, each in storages.items()}
    world.for_each(partial(_update, kernel, values.tensors, gradients.tensors, shards))
    storage.write(values, write)
    for each in storages.values():
        each.count_write()


def _update(
    kernel: Kernel, values: ByRank, gradients: ByRank, state: Mapping[str, ByRank], rank: int
) -> None:
    if values[rank].numel():
        kernel(values[rank], gradients[rank], {name: each[rank] for name, each in state.items()})


def without_cut_blocks(layout: Layout, block: int) -> Layout:
    """Returns `layout` if it cuts no block, or else one that splits the rows between blocks.

    A tensor that has no such rows is not split.
    """
    if not layout.split_axes or _blocks_dim(layout, block):
        return layout
    whole = Layout.replicated(layout.mesh, layout.shape, layout.at)
    rows = rows_of_blocks(layout.shape, block)
    if rows is None:
        return whole
    by_rows = whole.with_dim(0, (Factor(rows, layout.split_axes), Factor(layout.shape[0] // rows)))
    return by_rows if _blocks_dim(by_rows, block) else whole


def _blocks_dim(layout: Layout, block: int) -> Dim | None:
    """Returns how a layout splits the list of a tensor's blocks, or None if it cuts any."""
    count, rest = divmod(math.prod(layout.shape), block)
    parts = None if rest else algebra.cut(algebra.join(layout.dims), (count, block))
    return parts[0] if parts and not algebra.axes_of(parts[1]) else None


def _state_layout(shape: Shape, parameter: Layout, block: int) -> Layout:
    """Returns the layout in which each rank has the state of the blocks that it updates."""
    whole = Layout.replicated(parameter.mesh, shape, parameter.at)
    if not parameter.split_axes:
        return whole
    rank = len(parameter.dims)
    if shape[-rank:] == parameter.shape:
        return whole.with_dims((*whole.dims[:-rank], *parameter.dims))
    blocks = _blocks_dim(parameter, block)
    assert blocks, "the layout cuts no block"
    per_block = algebra.whole(shape[-1] // algebra.size_of(blocks))
    return whole.with_dim(len(shape) - 1, algebra.join((blocks, per_block)))


def _placed(tensor: torch.Tensor, layout: Layout, world: World) -> Storage:
    """Makes a tensor live, with shards of its own in `layout`, and returns their storage."""
    if isinstance(tensor, LiveTensor) and not ref_of(tensor).views:
        storage = ref_of(tensor).storage
        if storage.best.layout != layout or storage.world is not world:
            storage.copies = (_own_shards(tensor, layout, world),)
    else:
        storage = Storage([_own_shards(tensor, layout, world)])
        make_live(tensor, Ref.to_all_of(storage))
    return storage


def _own_shards(tensor: torch.Tensor, layout: Layout, world: World) -> Shards:
    return shards_in(tensor, layout, world).clone()
