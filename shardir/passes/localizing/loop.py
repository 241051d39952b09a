"""Unrolls a `dist.schedule` into the calls that one rank makes."""

from itertools import takewhile
from typing import NamedTuple, Self

from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import SSAValue

from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords
from shardir.dialects.dist.microbatches import has_microbatch_axis, is_split_by_microbatch
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.dialects.dist.symbols import microbatch_symbol, type_in_microbatch
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import functions_of, return_of
from shardir.passes.localizing.dense import Localizer, viewed
from shardir.passes.localizing.stage_functions import (
    LocalStage,
    MicrobatchKind,
    localize_stage,
    microbatch_kinds,
)


class LocalLoop:
    """Emits a schedule's calls. Microbatches whose shards are alike share their local functions.

    With symbolic sizes, all that are not empty share one, whose sizes depend on the symbol `mb`.
    """

    def __init__(self, schedule: ScheduleOp, outer: Localizer) -> None:
        self.schedule = schedule
        self.outer = outer
        self.body = schedule.body
        self.callees = functions_of(schedule.module)
        self.frames = [
            Localizer({**outer.coords, MICROBATCH_AXIS: microbatch}, outer.assume, outer.block)
            for microbatch in range(schedule.microbatches)
        ]
        """For each microbatch, its own local form of the body's values."""
        self.wholes = dict[SSAValue, SSAValue](zip(self.body.args, schedule.operands, strict=True))
        """The whole batch's value behind each argument of the body."""
        self.totals: dict[SSAValue, SSAValue] = {}
        """For each value of the body that accumulates, its total over the calls so far."""
        self.kinds: dict[CallOp, list[MicrobatchKind]] = {}
        self.stages: dict[tuple[CallOp, MicrobatchKind, bool], LocalStage] = {}

    def emit(self) -> list[FuncOp]:
        """Appends the calls to the outer block, and returns the functions that they need."""
        for op, microbatch in self.schedule.unrolled():
            if isinstance(op, CallOp):
                self._call(op, microbatch)
            elif not isinstance(op, ReturnOp):
                for operand in filter(self.outer.holds, op.operands):
                    self._local(operand, microbatch)
                self.frames[microbatch].emit(op)
        for part, whole in zip(return_of(self.body).operands, self.schedule.results, strict=True):
            if self.outer.holds(whole):
                self.outer.values[whole] = self.totals.get(part) or self._join(part, whole)
        stages = self.stages.values()
        return [each for stage in stages for each in (*stage.callees, stage.function) if each]

    def _local(self, value: SSAValue, microbatch: int) -> SSAValue:
        """Returns a value of the body in one microbatch. An argument is cut at its first use."""
        frame = self.frames[microbatch]
        if value in self.wholes and value not in frame.values:
            local = self.outer.local(self.wholes[value])
            if is_tensor(value) and is_split_by_microbatch(layout_of(value)):
                local = self._cut(local, layout_of(value), microbatch)
            frame.values[value] = local
        return frame.local(value)

    def _call(self, call: CallOp, microbatch: int) -> None:
        """Emits one stage's call for one microbatch, if this rank has a part in it."""
        adds = any(result in self.totals for result in call.results)
        function, operands, results, totals, _ = self._stage(call, microbatch, adds)
        if function is None:
            return
        arguments = [self._local(value, microbatch) for value in operands]
        if adds:
            arguments += [self.totals[value] for value in totals]
        types = [type_in_microbatch(type_, microbatch) for type_ in function.function_type.outputs]
        local = CallOp(function.sym_name.data, arguments, types)
        MICROBATCH.set(local, microbatch)
        Builder(self.outer.block, like=call).insert(local)
        self.frames[microbatch].values.update(zip(results, local.results, strict=False))
        self.totals.update(zip(totals, local.results[len(results) :], strict=True))

    def _stage(self, call: CallOp, microbatch: int, adds: bool) -> LocalStage:
        """Returns the callee's local form for a microbatch, building it if none so far will do."""
        callee = self.callees[call.callee.root_reference.data]
        if call not in self.kinds:
            every = [frame.coords for frame in self.frames]
            self.kinds[call] = microbatch_kinds(callee, every, self.outer.assume)
        kind = self.kinds[call][microbatch]
        key = call, kind, adds
        if key not in self.stages:
            earlier = sum(known is call for known, _, _ in self.stages)
            name = callee.sym_name.data + (f".{earlier}" if earlier else "")
            index = microbatch_symbol(len(self.frames)) if kind.is_symbolic else microbatch
            assume = self.outer.assume.where({MICROBATCH_AXIS: microbatch})
            inner = Localizer({**self.outer.coords, MICROBATCH_AXIS: index}, assume)
            self.stages[key] = localize_stage(call, callee, inner, adds, name)
        return self.stages[key]

    def _cut(self, whole: SSAValue, layout: Layout, microbatch: int) -> SSAValue:
        """Emits the slice of this rank's rows that belongs to one microbatch."""
        builder = Builder(self.outer.block, like=self.schedule)
        rows = _MicrobatchDim.of(layout, self.outer.coords)
        shape = layout.local_shape(self.frames[microbatch].coords)
        earlier = (layout.local_shape(frame.coords) for frame in self.frames[:microbatch])
        start = sum(other[rows.dim] for other in earlier) // rows.blocks
        end = start + shape[rows.dim] // rows.blocks
        unfolded = rows.unfold(builder, whole)
        part = builder.aten(
            "slice",
            unfolded,
            shape=rows.unfolded(shape),
            dim=rows.unfolded_dim,
            start=start,
            end=end,
            step=1,
        )
        return viewed(builder, part, shape)

    def _join(self, part: SSAValue, whole: SSAValue) -> SSAValue:
        """Emits the concatenation of what all microbatches made for `part`."""
        builder = Builder(self.outer.block, like=self.schedule)
        rows = _MicrobatchDim.of(layout_of(part), self.outer.coords)
        shape = layout_of(whole).local_shape(self.outer.coords)
        pieces = [self._local(part, microbatch) for microbatch in range(len(self.frames))]
        pieces = [rows.unfold(builder, piece) for piece in pieces]
        joined = builder.aten("cat", *pieces, shape=rows.unfolded(shape), dim=rows.unfolded_dim)
        return viewed(builder, joined, shape)


class _MicrobatchDim(NamedTuple):
    """The dim that `mb` splits, which a rank holds as blocks that each have all microbatches.

    With several blocks, a microbatch is a plain slice only in a view that unfolds the dim in two.
    """

    dim: int
    blocks: int

    @classmethod
    def of(cls, layout: Layout, coords: Coords) -> Self:
        index = next(i for i, dim in enumerate(layout.dims) if has_microbatch_axis(dim))
        major = takewhile(lambda factor: not has_microbatch_axis((factor,)), layout.dims[index])
        blocks = algebra.local_size(tuple(major), coords)
        return cls(index, 1 if blocks == 0 else blocks)

    @property
    def unfolded_dim(self) -> int:
        return self.dim if self.blocks == 1 else self.dim + 1

    def unfolded(self, shape: Shape) -> Shape:
        dim, blocks = self
        if blocks == 1:
            return shape
        return (*shape[:dim], blocks, shape[dim] // blocks, *shape[dim + 1 :])

    def unfold(self, builder: Builder, value: SSAValue) -> SSAValue:
        return viewed(builder, value, self.unfolded(tensor_of(value).shape))
