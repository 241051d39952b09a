"""What really runs: the fused program of each rank that stands for others."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.collectives import CommunicationOp, RecvOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop
from shardir.dialects.dist.symbols import symbols_of
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, tensor_of
from shardir.dialects.module import body_ops, entry_of, functions_of, layouts_in, mesh_of, steps_of
from shardir.dialects.sizes import evaluate, is_static, symbols_in
from shardir.passes.driver import run_passes
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.localizing.localize import localized
from shardir.passes.resharding.lower_reshard import LowerReshard


class LocalProgram:
    """One rank's functions, as the back end gets them."""

    def __init__(self, module: ModuleOp, coords: Coords) -> None:
        self.coords = coords
        largest = {symbol.name: _largest(symbol) for symbol in symbols_of(module)}  # where no shard or tile is empty
        self.module = localized(module, mesh_of(module).rank_at(coords), largest, startup=False)
        run_passes(self.module, [Fuse()])
        self.functions = functions_of(self.module)
        self.entry = _costed_function(self.module)

    def callee(self, call: CallOp) -> FuncOp:
        return _callee(call, self.functions, self.entry)


class Programs:
    """A program for all ranks, and the ranks that stand for all: the first one of each slice of the mesh."""

    def __init__(self, module: ModuleOp) -> None:
        if any(isinstance(op, ReshardOp) for op in body_ops(module)):
            run_passes(module := module.clone(), [LowerReshard()])
        self.module, self.entry = module, _costed_function(module)
        self.ranks = representatives(module)

    @cached_property
    def local(self) -> list[LocalProgram]:
        return [LocalProgram(self.module, coords) for coords in self.ranks]

    @cached_property
    def runs(self) -> Counter[Operation]:
        """How often in a step each op that sends data runs."""
        runs, functions = Counter[Operation](), functions_of(self.module)

        def visit(function: FuncOp, times: int) -> None:
            for op in function.body.block.ops:
                if isinstance(op, ScheduleOp):
                    visit(op.body, times * op.microbatches)
                elif isinstance(op, TilesOp):
                    for body, count in Counter(op.functions()).items():
                        visit(body, times * count)
                elif isinstance(op, CallOp):
                    visit(_callee(op, functions, self.entry), times)
                elif sends(op):
                    runs[op] += times

        visit(self.entry, 1)
        return runs

    def holders(self, layout: Layout) -> tuple[int, ...]:
        """Indices into `ranks`."""
        return tuple(index for index, coords in enumerate(self.ranks) if layout.holds(coords))


def representatives(module: ModuleOp) -> list[Coords]:
    origin = {axis.name: 0 for axis in mesh_of(module).axes}
    places = {tuple((origin | {a.name: i for a, i in layout.at}).values()) for layout in layouts_in(module)}
    return [dict(zip(origin, place, strict=True)) for place in sorted(places)] or [origin]


def _costed_function(module: ModuleOp) -> FuncOp:
    """Returns the entry function. In hand-written IR, the first public one may stand in for it."""
    public = (function for function in steps_of(module) if not is_in_loop(function))
    return entry_of(module, default=next(public, None))


def sends(op: Operation) -> bool:
    is_collective = isinstance(op, CommunicationOp) and not isinstance(op, RecvOp)
    return is_collective or (isinstance(op, ExchangeOp) and bool(op.axes))


def largest_shape(value: SSAValue) -> tuple[int, ...]:
    """Of a dense value: in the first microbatch, with each symbol at its upper bound, or without one at its example."""
    shape = tensor_of(value).shape
    return shape if is_static(shape) else evaluate(shape, {s.name: _largest(s) for s in symbols_in(shape)})


def largest_bytes(value: SSAValue) -> int:
    return ITEM_SIZES[tensor_of(value).dtype] * math.prod(largest_shape(value)) if is_tensor(value) else 0


def _largest(symbol: Any) -> int:
    return 0 if symbol.name == MICROBATCH_AXIS else getattr(symbol, "max", None) or symbol.example


def _callee(call: CallOp, functions: dict[str, FuncOp], entry: FuncOp) -> FuncOp:
    function = functions.get(call.callee.root_reference.data)
    if function is None or function is entry or function is call.parent_op():
        raise error_at(call, f"the cost of a call of {call.callee} cannot be predicted")
    return function
