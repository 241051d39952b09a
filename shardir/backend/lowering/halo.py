"""Lowers `dist.halo` and `dist.halo_sum`."""

from collections.abc import Callable
from typing import Any

from shardir.backend.collectives.halo import HaloExchange
from shardir.backend.lowering.collectives import exchanged
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.dist.halo import HaloBase, HaloOp, HaloSumOp
from shardir.dialects.module import mesh_of
from shardir.dialects.sizes import Values, symbols_in


@lowering(HaloOp)
def _halo(e: Emitter, op: HaloOp) -> Lowered:
    start = _starter(e, op, HaloExchange.gather)
    return exchanged(e, op, e.call(start, e.empty(op.result), op.arg("fill", 0), *op.operands))


@lowering(HaloSumOp)
def _halo_sum(e: Emitter, op: HaloSumOp) -> Lowered:
    start = _starter(e, op, HaloExchange.accumulate)
    return exchanged(e, op, e.call(start, e.empty(op.result), op.input))


def _starter(e: Emitter, op: HaloBase, method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `method` of the op's exchange, which with symbols is planned for each of their values."""
    mesh = mesh_of(e.module)
    comm = e.env.comm
    ranks = mesh.group(op.split_axes, e.rank)
    group = comm.group(mesh, op.axes) if op.axes else None

    def plan(values: Values | None) -> HaloExchange:
        return HaloExchange(op.line(values), op.arg("dim"), ranks, comm, group)

    if not symbols_in(op.sizes):
        fixed = plan(None)
        return lambda *arguments: method(fixed, *arguments)
    current = e.symbols.derived(plan, op.sizes)
    return lambda *arguments: method(current(), *arguments)
