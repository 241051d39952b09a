"""Lowers `dist.shift`, the message of a ring, and `dist.resize`, which pads all to one size."""

from functools import partial

from torch import Tensor

from shardir.backend.collectives.ring import start_shift
from shardir.backend.lowering.collectives import exchanged
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.dist.ring import ResizeOp, ShiftOp
from shardir.dialects.module import mesh_of


@lowering(ShiftOp)
def _shift(e: Emitter, op: ShiftOp) -> Lowered:
    mesh = mesh_of(e.module)
    (axis,) = op.axes
    coords = mesh.coords(e.rank)

    def neighbour(places: int) -> int:
        return mesh.rank_at({**coords, axis.name: (coords[axis.name] + places) % axis.size})

    source = neighbour(-op.arg("by"))
    target = neighbour(op.arg("by"))
    start = partial(start_shift, e.env.comm, e.env.comm.group(mesh, op.axes), source, target)
    return exchanged(e, op, e.call(start, *op.operands))


@lowering(ResizeOp)
def _resize(e: Emitter, op: ResizeOp) -> Lowered:
    return e.call(_copy_start, e.empty(op.result), op.input, op.arg("dim"))


def _copy_start(target: Tensor, source: Tensor, dim: int) -> Tensor:
    """Copies as much of the start of `source` along `dim` as fits, and zeros the rest."""
    length = min(source.shape[dim], target.shape[dim])
    target.narrow(dim, 0, length).copy_(source.narrow(dim, 0, length))
    target.narrow(dim, length, target.shape[dim] - length).zero_()
    return target
