"""Making the storage for an ordinary tensor that is assigned to a live tensor's `.data`.

`model.to()` makes such assignments.
"""

from functools import cache

import torch

from shardir.comm.simulation.simulator import Simulator
from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.eager.live.operands import expect_same
from shardir.eager.live.storage import Storage
from shardir.interop.private.subclasses import has_memory
from shardir.runtime.shards import Shards

_ONE_RANK = Mesh(dp=1)


def storage_for(value: torch.Tensor, old: Storage) -> Storage:
    """Returns a storage with a copy of `value`, split as `old` is.

    If `value` is on another device, the storage holds `value` itself, whole.
    """
    world, layout = old.home or (old.world, old.best.layout)
    if has_memory(value) and value.device != world.device:
        return _away_from(world, layout, value)
    if value.shape != layout.shape:
        layout = Layout.replicated(layout.mesh, value.shape)
    expect_same(world, "a tensor that is assigned to .data", value)
    return Storage([Shards.cut_from(value.detach(), world, layout).clone()])


def _away_from(world: World, layout: Layout, value: torch.Tensor) -> Storage:
    """Returns a storage that this process holds alone, as after `model.cpu()`.

    It remembers `world` and `layout`, to be split that way again when it returns.
    """
    whole = Layout.replicated(_ONE_RANK, value.shape)
    storage = Storage([Shards.of(_one_rank_on(value.device), whole, [value.detach()])])
    storage.home = world, layout
    return storage


@cache
def _one_rank_on(device: torch.device) -> World:
    return Simulator(_ONE_RANK, device)
