"""The messages of a ring, and the padding that makes them all of one size."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardir.backend.comm.interface import Comm, CommGroup
from shardir.backend.lowering.collectives import exchanged
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.dist.ring import ResizeOp, ShiftOp
from shardir.dialects.module import mesh_of


@lowering(ShiftOp)
def _shift(e: Emitter, op: ShiftOp) -> Lowered:
    mesh, (axis,) = mesh_of(e.module), op.axes
    coords, group = mesh.coords(e.rank), e.env.comm.group(mesh, op.axes)
    steps = -op.arg("by"), op.arg("by")
    source, target = (mesh.rank_at({**coords, axis.name: (coords[axis.name] + by) % axis.size}) for by in steps)
    return exchanged(e, op, e.call(partial(_start_shift, e.env.comm, group, source, target), *op.operands))


def _start_shift(
    comm: Comm, group: CommGroup, source: int, target: int, *tensors: Tensor
) -> Callable[[], list[Tensor]]:
    """It is an all-to-all with one peer each way, in which sends and receives cannot block each other."""
    sizes, shapes = [tensor.numel() for tensor in tensors], [tensor.shape for tensor in tensors]
    outgoing, incoming = tensors[0].new_empty(sum(sizes)), tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(outgoing.split_with_sizes(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    comm.sent += outgoing.nbytes
    taken, given = ([sum(sizes) * (rank == peer) for rank in group.ranks] for peer in (source, target))
    wait = group.all_to_all(incoming, outgoing, taken, given)

    def finish() -> list[Tensor]:
        wait()
        return list(map(torch.Tensor.view, incoming.split_with_sizes(sizes), shapes))

    return finish


@lowering(ResizeOp)
def _resize(e: Emitter, op: ResizeOp) -> Lowered:
    return e.call(_copy_start, e.empty(op.result), op.input, op.arg("dim"))


def _copy_start(target: Tensor, source: Tensor, dim: int) -> Tensor:
    length = min(source.shape[dim], target.shape[dim])
    target.narrow(dim, 0, length).copy_(source.narrow(dim, 0, length))
    target.narrow(dim, length, target.shape[dim] - length).zero_()
    return target
