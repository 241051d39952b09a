"""Running an update kernel on shards, for an optimizer whose state is quantized in blocks.

A block is a run of elements of the flattened parameter that share one scale. If no rank's shard
cuts a block, then the shards' blocks are those of one device, and so is the result.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardir.comm.world import World
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout, Shape
from shardir.eager.live.bulk import copy_all, reshard_all
from shardir.eager.live.operands import expect_same
from shardir.eager.live.storage import Ref, Storage, Write
from shardir.eager.live.tensor import LiveTensor, make_live, ref_of
from shardir.interop.host_tensor import on_device
from shardir.interop.quantized import rows_of_blocks
from shardir.runtime.shards import ByRank, Shards, shards_in
from shardir.support.caches import shape_cache

Kernel = Callable[[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]], object]
"""Updates a shard of a parameter in place, given those of its gradient and of its state.

Workers get it pickled, so it must hold no live tensor.
"""

_ABOUT = "the update of parameters whose shards cut blocks"


class BlockUpdate:
    """The update of one live parameter, with all its tensors split so that no block is cut.

    The tensors of `state` become live, and stay split so. Each has an entry for every element of
    the parameter, or is flat with equally many for every block. It may have leading dims too.
    Making one is collective.
    """

    def __init__(
        self,
        parameter: torch.Tensor,
        gradient: torch.Tensor,
        state: Mapping[str, torch.Tensor],
        block: int,
        write: Write,
        on_host: bool,
    ) -> None:
        """With `on_host`, the state rests on the host between steps."""
        self._storage = ref_of(parameter).storage
        self._write = write
        self.world = self._storage.world
        self.values = best = self._storage.best
        self.layout = layout = without_cut_blocks(best.layout, block)
        """The one that the kernel runs in, which `values` and `gradients` may yet have to take."""
        if not isinstance(gradient, LiveTensor):
            expect_same(self.world, f"the gradient of {best.name}", gradient)
        self.gradients = shards_in(gradient, best.layout, self.world).cast(best.dtype)
        self._state = {
            name: _placed(tensor, _state_layout(tuple(tensor.shape), layout, block), self.world)
            for name, tensor in state.items()
        }
        for storage in self._state.values() if on_host and not layout.at else ():
            if not storage.best.is_on_host:
                storage.copies = (storage.best.offloaded(),)
        shapes = {tensor.shape for tensor in state.values() if tensor.ndim > 1}
        self.can_join = not parameter.numel() % block and shapes <= {parameter.shape}
        """Whether its tensors, flattened, can be joined with another update's."""

    def tensors(self, values: Shards, gradients: Shards) -> "_Tensors":
        """Returns what the kernel takes, given the parameter and its gradient in `layout`."""
        state = {name: storage.best.tensors for name, storage in self._state.items()}
        return _Tensors(values.tensors, gradients.contiguous().tensors, state)

    def commit(self) -> None:
        self._storage.write(self.values, self._write)
        for storage in self._state.values():
            storage.count_write()


class _Tensors(NamedTuple):
    values: ByRank
    gradients: ByRank
    state: dict[str, ByRank]


def run_updates(kernel: Kernel, updates: Sequence[BlockUpdate]) -> None:
    """Calls `kernel` once on each rank. Collective. Several updates must all be able to join."""
    moving = [each for each in updates if each.layout != each.values.layout]
    moved = dict(zip(moving, _in_their_layouts(moving), strict=True))
    tensors = [each.tensors(*moved.get(each, (each.values, each.gradients))) for each in updates]
    updates[0].world.for_each(partial(_update, kernel, tensors))
    copy_all([each.values for each in moving], (values for values, _ in moved.values()), _ABOUT)
    for update in updates:
        update.commit()


def _in_their_layouts(updates: Sequence[BlockUpdate]) -> Iterator[tuple[Shards, Shards]]:
    """Yields copies of each update's values and gradients, which travel in buckets."""
    sources = [shards for each in updates for shards in (each.values, each.gradients)]
    layouts = [each.layout for each in updates for _ in range(2)]
    copies = map(Shards.clone, reshard_all(sources, layouts, _ABOUT))
    return zip(copies, copies, strict=True)


def _update(kernel: Kernel, updates: Sequence[_Tensors], rank: int) -> None:
    held = [each for each in updates if each.values[rank].numel()]
    if not held:
        return
    values = [each.values[rank] for each in held]
    state = {name: [each.state[name][rank] for each in held] for name in held[0].state}
    joined = _joined(values)
    joined_state = {name: _joined(tensors) for name, tensors in state.items()}
    kernel(joined, _joined([each.gradients[rank] for each in held]), joined_state)
    _write_back(joined, values)
    for name, tensors in state.items():
        _write_back(joined_state[name], tensors)


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns one tensor on the device: a single one in its shape, and several flattened."""
    if len(tensors) == 1:
        return on_device(tensors[0])
    return torch.cat([on_device(tensor).view(-1) for tensor in tensors])


def _write_back(joined: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if joined is not tensors[0]:
        parts = joined.view(-1).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


@shape_cache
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


@shape_cache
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
