"""Runs one rank's side of the collectives that a reshard consists of.

Each has a `Transfer`, which is planned once and called at every step. Those in `local.py` need no
other rank, those in `groups.py` involve a whole group, and those in `messages.py` single peers.
"""

from functools import lru_cache

import torch

from shardir.backend.collectives.interface import Comm
from shardir.backend.collectives.transfers.base import Pending, Transfer
from shardir.backend.collectives.transfers.groups import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    ReduceScatter,
)
from shardir.backend.collectives.transfers.local import Slice, ToPartial
from shardir.backend.collectives.transfers.messages import Recv, Send
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.layout import Layout
from shardir.interop.host_tensor import on_device
from shardir.passes.resharding import plan

__all__ = ["TRANSFERS", "AllReduce", "Pending", "Transfer", "reshard"]

TRANSFERS: dict[type[ops.CollectiveOp], type[Transfer]] = {
    ops.SliceOp: Slice,
    ops.ToPartialOp: ToPartial,
    ops.AllReduceOp: AllReduce,
    ops.BroadcastOp: Broadcast,
    ops.AllGatherOp: AllGather,
    ops.ReduceScatterOp: ReduceScatter,
    ops.AllToAllOp: AllToAll,
    ops.SendOp: Send,
    ops.RecvOp: Recv,
}


def reshard(shard: torch.Tensor, source: Layout, target: Layout, comm: Comm) -> torch.Tensor:
    """Returns this rank's shard in the `target` layout, which may be a view of `shard`.

    This is for use outside any graph. Every rank of the mesh must call it.
    """
    shard = on_device(shard)
    for transfer in _transfers(source, target, shard.dtype, comm):
        if not transfer.takes_part:
            shard = shard.new_empty(0)
            continue
        if isinstance(transfer, AllReduce | Send):  # these overwrite their operand, or keep it
            shard = shard.clone(memory_format=torch.contiguous_format)
        shard = transfer([shard])()[0]
    return shard


@lru_cache(maxsize=256)
def _transfers(source: Layout, target: Layout, dtype: torch.dtype, comm: Comm) -> list[Transfer]:
    coords = source.mesh.coords(comm.rank)
    transfers = []
    for collective in plan(source, target):
        # A plan names only the sending half of a message.
        kinds = (ops.SendOp, ops.RecvOp) if collective.kind is ops.SendOp else (collective.kind,)
        for kind in kinds:
            transfers.append(TRANSFERS[kind]([collective._replace(kind=kind)], dtype, coords, comm))
    return transfers
