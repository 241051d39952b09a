"""A step as the list of what runs, with the loop over microbatches unrolled. A call stays one event."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.dist.layout import Layout, Slice
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop, is_partial_in_time
from shardir.dialects.dist.types import is_tensor, layout_of
from shardir.dialects.module import layouts_in, mesh_of, return_of, steps_of
from shardir.errors import ShardirError


class Event(NamedTuple):
    """One run of an op. Its inputs and outputs name values apart for each microbatch."""

    op: Operation
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    microbatch: int = 0


class UnrolledStep:
    """The events of each function, and the ranks that stand for all: the first one of each slice of the mesh."""

    def __init__(self, module: ModuleOp) -> None:
        self.functions = {function.sym_name.data: function for function in steps_of(module)}
        entries = [function for function in self.functions.values() if not is_in_loop(function)]
        if not entries:
            raise ShardirError("the program has no @step or @main")
        self.entry = self.functions.get("step") or self.functions.get("main") or entries[0]
        origin = {axis.name: 0 for axis in mesh_of(module).axes}
        places = {tuple((origin | {a.name: i for a, i in layout.at}).values()) for layout in layouts_in(module)}
        self.ranks: list[Coords] = [dict(zip(origin, place, strict=True)) for place in sorted(places)] or [origin]
        self._events: dict[FuncOp, list[Event]] = {}
        self._holders: dict[Slice, tuple[int, ...]] = {}

    def events(self, function: FuncOp) -> list[Event]:
        if function not in self._events:
            self._events[function] = [event for op in function.body.block.ops for event in _events_of(op)]
        return self._events[function]

    def callee(self, call: CallOp) -> FuncOp:
        function = self.functions.get(call.callee.root_reference.data)
        if function is None or function is self.entry or function is call.parent_op():
            raise error_at(call, f"the cost of a call of {call.callee} cannot be predicted")
        return function

    def holders(self, layout: Layout) -> tuple[int, ...]:
        """The ranks that hold a tensor, as indices into `ranks`."""
        if layout.at not in self._holders:
            self._holders[layout.at] = tuple(i for i, coords in enumerate(self.ranks) if layout.holds(coords))
        return self._holders[layout.at]

    def runners(self, op: Operation) -> tuple[int, ...]:
        """The ranks that hold any tensor of an op."""
        layouts = {layout_of(value) for value in (*op.operands, *op.results) if is_tensor(value)}
        return tuple(sorted({rank for layout in layouts for rank in self.holders(layout)}))


def _events_of(op: Operation) -> Iterator[Event]:
    if not isinstance(op, ScheduleOp):
        yield Event(op, tuple(op._operands), op.results)
        return
    end, outer = return_of(op.body), dict[SSAValue, SSAValue](zip(op.body.args, op.operands, strict=True))
    for inner, microbatch in op.unrolled():
        if inner is not end:
            inputs = tuple(outer.get(value) or (value, microbatch) for value in inner._operands)
            yield Event(inner, inputs, tuple((value, microbatch) for value in inner.results), microbatch)
    # A sum lives in the first microbatch's part, and the later parts are added as they are made.
    joined = [value for value in end.operands if not is_partial_in_time(layout_of(value))]
    later = [(value, microbatch) for value in joined for microbatch in range(1, op.microbatches)]
    yield Event(op, (*((value, 0) for value in end.operands), *later), op.results)
