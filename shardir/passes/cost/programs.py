"""Prepares the programs that an estimate replays: one for each stage, as it will really run.

Ranks of one stage differ only in their shards, and the first has the largest. So it stands for all
of them.
"""

import math
from collections import Counter
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.blocks.repetition import Repetition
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
from shardir.dialects.offload import HostCopy
from shardir.dialects.sizes import evaluate, is_static, symbols_in
from shardir.passes.driver import run_passes
from shardir.passes.fusion.fuse import Fuse
from shardir.passes.localizing.localize import localized
from shardir.passes.resharding.lower_reshard import LowerReshard
from shardir.passes.unfolding.loop_calls import loops_to_calls


class LocalProgram:
    """One rank's functions, as the back end gets them."""

    def __init__(self, module: ModuleOp, coords: Coords) -> None:
        self.coords = coords
        # At these sizes no shard or tile is empty.
        largest = {symbol.name: _largest(symbol) for symbol in symbols_of(module)}
        self.module = localized(module, mesh_of(module).rank_at(coords), largest, startup=False)
        run_passes(self.module, [Fuse()])
        # Memory peaks at an end of a loop, and only plain ops show what is in flight from the turn
        # before.
        loops_to_calls(self.module, plain_turns=2)
        self.functions = functions_of(self.module)
        self.entry = _costed_function(self.module)

    def callee(self, call: CallOp) -> FuncOp:
        return _callee(call, self.functions, self.entry)


class RankPrograms:
    """A program for all ranks, the ranks that stand for all, and their own programs."""

    def __init__(self, module: ModuleOp) -> None:
        if any(isinstance(op, ReshardOp) for op in body_ops(module)):
            module = module.clone()
            run_passes(module, [LowerReshard()])
        self.module = module
        self.entry = _costed_function(module)
        self.ranks = representatives(module)

    @cached_property
    def local(self) -> list[LocalProgram]:
        return [LocalProgram(self.module, coords) for coords in self.ranks]

    @cached_property
    def runs(self) -> Counter[Operation]:
        """How often in a step each op runs that sends data, to other ranks or to the host."""
        runs = Counter[Operation]()
        functions = functions_of(self.module)

        def visit(function: FuncOp, calls: int) -> None:
            repetition = Repetition(function.body.block)
            for op in function.body.block.ops:
                times = calls * repetition.count(op)
                if isinstance(op, ScheduleOp):
                    visit(op.body, times * op.microbatches)
                elif isinstance(op, TilesOp):
                    for body, count in Counter(op.functions()).items():
                        visit(body, times * count)
                elif isinstance(op, CallOp):
                    visit(_callee(op, functions, self.entry), times)
                elif sends(op) or isinstance(op, HostCopy):
                    runs[op] += times

        visit(self.entry, 1)
        return runs

    def holders(self, layout: Layout) -> tuple[int, ...]:
        """Returns the indices in `ranks` of those that hold a part of a tensor."""
        return tuple(index for index, coords in enumerate(self.ranks) if layout.holds(coords))


def representatives(module: ModuleOp) -> list[Coords]:
    """Returns the first rank of each slice of the mesh that some tensor lies on, in order."""
    first = {axis.name: 0 for axis in mesh_of(module).axes}
    slices = ({axis.name: index for axis, index in layout.at} for layout in layouts_in(module))
    places = {tuple((first | fixed).values()) for fixed in slices}
    return [dict(zip(first, place, strict=True)) for place in sorted(places)] or [first]


def _costed_function(module: ModuleOp) -> FuncOp:
    """Returns the entry function. In hand-written IR, the first public one may stand in for it."""
    public = (function for function in steps_of(module) if not is_in_loop(function))
    return entry_of(module, default=next(public, None))


def sends(op: Operation) -> bool:
    """Returns whether an op sends data to other ranks."""
    is_collective = isinstance(op, CommunicationOp) and not isinstance(op, RecvOp)
    return is_collective or (isinstance(op, ExchangeOp) and bool(op.axes))


def largest_shape(value: SSAValue) -> tuple[int, ...]:
    """Returns a dense value's shape where memory is tightest.

    That is in the first microbatch, with each symbol at its upper bound, or else at its example.
    """
    shape = tensor_of(value).shape
    if is_static(shape):
        return shape
    return evaluate(shape, {symbol.name: _largest(symbol) for symbol in symbols_in(shape)})


def largest_bytes(value: SSAValue) -> int:
    if not is_tensor(value):
        return 0
    return ITEM_SIZES[tensor_of(value).dtype] * math.prod(largest_shape(value))


def _largest(symbol: Any) -> int:
    if symbol.name == MICROBATCH_AXIS:
        return 0
    return getattr(symbol, "max", None) or symbol.example


def _callee(call: CallOp, functions: dict[str, FuncOp], entry: FuncOp) -> FuncOp:
    function = functions.get(call.callee.root_reference.data)
    if function is None or function is entry or function is call.parent_op():
        raise error_at(call, f"the cost of a call of {call.callee} cannot be predicted")
    return function
