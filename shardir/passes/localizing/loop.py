"""`dist.schedule` as one rank's list of calls."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, Region, SSAValue

from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Coords, grid
from shardir.dialects.dist.microbatches import is_accumulated, is_split_by_microbatch
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.dialects.dist.symbols import microbatch_symbol, type_in_microbatch
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import functions_of, return_of
from shardir.dialects.rules.op import assignment_for
from shardir.dialects.sizes import GuardedSizes, is_static
from shardir.passes.localizing.dense import Localizer
from shardir.passes.localizing.tiles import emit_with_tiles

_ACCUMULATE = {"sum": "add", "max": "maximum", "min": "minimum"}


class _Variant(NamedTuple):
    """A stage function on this rank. It takes `operands` and then the totals so far, if there are any yet, and
    returns `results` and then the new totals. These are values of the body.
    """

    function: FuncOp | None
    operands: Sequence[SSAValue]
    results: Sequence[SSAValue]
    totals: Sequence[SSAValue]
    callees: Sequence[FuncOp] = ()
    """The functions of its tiles."""


class _Kind(NamedTuple):
    """All that the local form of a function depends on, in one microbatch."""

    key: Hashable
    is_symbolic: bool = False


class LocalLoop:
    """Emits a schedule's calls. Microbatches whose shards are alike share their local functions.

    With symbolic sizes, all that are not empty share one, whose sizes depend on the symbol `mb`.
    """

    def __init__(self, schedule: ScheduleOp, outer: Localizer) -> None:
        self.schedule, self.outer, self.body = schedule, outer, schedule.body
        self.callees = functions_of(schedule.module)
        self.frames = [
            Localizer({**outer.coords, MICROBATCH_AXIS: m}, outer.assume, outer.block)
            for m in range(schedule.microbatches)
        ]
        self.wholes = dict[SSAValue, SSAValue](zip(self.body.args, schedule.operands, strict=True))
        self.totals: dict[SSAValue, SSAValue] = {}
        self.kinds: dict[CallOp, list[_Kind]] = {}
        self.variants: dict[tuple[CallOp, _Kind, bool], _Variant] = {}

    def emit(self) -> list[FuncOp]:
        """Returns the functions that the calls need."""
        for op, microbatch in self.schedule.unrolled():
            if isinstance(op, CallOp):
                self._call(op, microbatch)
            elif not isinstance(op, ReturnOp):
                for operand in filter(self.outer.holds, op.operands):
                    self._local(operand, microbatch)
                self.frames[microbatch].emit(op)
        for part, whole in zip(return_of(self.body).operands, self.schedule.results, strict=True):
            if self.outer.holds(whole):
                self.outer.values[whole] = self.totals[part] if part in self.totals else self._join(part, whole)
        return [f for variant in self.variants.values() for f in (*variant.callees, variant.function) if f]

    def _local(self, value: SSAValue, microbatch: int) -> SSAValue:
        frame = self.frames[microbatch]
        if value in self.wholes and value not in frame.values:
            whole = self.outer.local(self.wholes[value])
            is_part = is_tensor(value) and is_split_by_microbatch(layout_of(value))
            frame.values[value] = self._cut(whole, layout_of(value), microbatch) if is_part else whole
        return frame.local(value)

    def _call(self, call: CallOp, microbatch: int) -> None:
        frame, callee = self.frames[microbatch], self.callees[call.callee.root_reference.data]
        if call not in self.kinds:
            self.kinds[call] = _kinds(callee, [frame.coords for frame in self.frames], self.outer.assume)
        adds = any(result in self.totals for result in call.results)
        kind = self.kinds[call][microbatch]
        if (key := (call, kind, adds)) not in self.variants:
            count = sum(known is call for known, _, _ in self.variants)
            name = callee.sym_name.data + (f".{count}" if count else "")
            index = microbatch_symbol(len(self.frames)) if kind.is_symbolic else microbatch
            assume = self.outer.assume.where({MICROBATCH_AXIS: microbatch})
            inner = Localizer({**frame.coords, MICROBATCH_AXIS: index}, assume)
            self.variants[key] = _specialize(call, callee, inner, adds, name)
        function, operands, results, totals, _ = self.variants[key]
        if function is None:
            return
        arguments = [self._local(value, microbatch) for value in operands] + [self.totals[v] for v in totals if adds]
        types = [type_in_microbatch(type_, microbatch) for type_ in function.function_type.outputs]
        local = CallOp(function.sym_name.data, arguments, types)
        MICROBATCH.set(local, microbatch)
        Builder(frame.block, like=call).insert(local)
        frame.values.update(zip(results, local.results, strict=False))
        self.totals.update(zip(totals, local.results[len(results) :], strict=True))

    def _cut(self, whole: SSAValue, layout: Layout, microbatch: int) -> SSAValue:
        builder, shape = Builder(self.outer.block, like=self.schedule), layout.local_shape(self._coords(microbatch))
        dim, blocks = _microbatch_dim(layout, self.outer.coords)
        start = sum(layout.local_shape(self._coords(m))[dim] for m in range(microbatch)) // blocks
        rows = _view(builder, whole, _unfolded(tensor_of(whole).shape, dim, blocks))
        end, unfolded = start + shape[dim] // blocks, _unfolded(shape, dim, blocks)
        part = builder.aten("slice", rows, shape=unfolded, dim=dim + (blocks != 1), start=start, end=end, step=1)
        return _view(builder, part, shape)

    def _join(self, part: SSAValue, whole: SSAValue) -> SSAValue:
        builder, shape = Builder(self.outer.block, like=self.schedule), layout_of(whole).local_shape(self.outer.coords)
        dim, blocks = _microbatch_dim(layout_of(part), self.outer.coords)
        pieces = [self._local(part, microbatch) for microbatch in range(len(self.frames))]
        pieces = [_view(builder, piece, _unfolded(tensor_of(piece).shape, dim, blocks)) for piece in pieces]
        joined = builder.aten("cat", *pieces, shape=_unfolded(shape, dim, blocks), dim=dim + (blocks != 1))
        return _view(builder, joined, shape)

    def _coords(self, microbatch: int) -> Coords:
        return self.frames[microbatch].coords


def _specialize(call: CallOp, callee: FuncOp, inner: Localizer, adds: bool, name: str) -> _Variant:
    inner.values = {arg: inner.argument(arg) for arg in callee.args}
    *ops, end = callee.body.block.ops
    callees = [function for op in ops for function in emit_with_tiles(op, inner, name)]
    made = {result: inner.local(v) for result, v in zip(call.results, end.operands, strict=True) if inner.holds(v)}
    totals = [result for result in made if any(_is_total(result, use.operation) for use in result.uses)]
    results = [result for result in made if not all(_is_total(result, use.operation) for use in result.uses)]
    returned = [made[v] for v in results] + [_accumulate(inner, v, made[v]) if adds else made[v] for v in totals]
    inner.block.add_op(ReturnOp(*returned))
    inner.drop_unused()
    operands = [value for value, arg in zip(call.operands, inner.block.args, strict=False) if arg.first_use]
    for arg in reversed(inner.block.args):
        if arg.first_use is None:
            inner.block.erase_arg(arg)
    if len(inner.block.ops) == 1 and not returned:
        return _Variant(None, [], [], [])
    types = (inner.block.arg_types, [value.type for value in returned])
    return _Variant(FuncOp(name, types, Region(inner.block), "private"), operands, results, totals, callees)


def _is_total(value: SSAValue, user: Operation) -> bool:
    return isinstance(user, ReturnOp) and is_accumulated(layout_of(value))


def _accumulate(inner: Localizer, total: SSAValue, part: SSAValue) -> SSAValue:
    """Adds `part` to a new argument as soon as it is made, so that no second set of gradients builds up."""
    maker = part.owner if isinstance(part.owner, Operation) else None
    builder = Builder((maker and maker.next_op) or inner.block, like=maker)
    return builder.aten(_ACCUMULATE[layout_of(total).reduction], inner.argument(total), part)


def _kinds(function: FuncOp, microbatches: Sequence[Coords], assume: GuardedSizes) -> list[_Kind]:
    ops = list(function.body.block.ops)
    if any(_reads_position(op) for op in ops if isinstance(op, AtenOp) and op.rule.located):
        return [_Kind(coords[MICROBATCH_AXIS]) for coords in microbatches]
    values = filter(is_tensor, (*function.args, *(result for op in ops for result in op.results)))
    dims = {dim for layout in set(map(layout_of, values)) for dim in layout.dims if _has_time(dim)}
    factors = sorted({factor for dim in dims for factor in dim if _has_time((factor,))}, key=repr)
    if not is_static(factor.size for factor in factors):
        empty = (tuple(assume.is_empty(factor.local_size(coords)) for factor in factors) for coords in microbatches)
        return [_Kind(key, is_symbolic=True) for key in empty]
    # A collective also depends on the sizes of its peers' shards.
    places = [
        (factor, peer) for factor in factors for peer in grid([a for a in factor.axes if a.name != MICROBATCH_AXIS])
    ]
    return [_Kind(tuple(factor.local_size({**coords, **peer}) for factor, peer in places)) for coords in microbatches]


def _reads_position(op: AtenOp) -> bool:
    splits = assignment_for(op).splits
    return any(_has_time(splits[factor]) for factor in op.rule.located)


def _has_time(dim: Dim) -> bool:
    return any(axis.name == MICROBATCH_AXIS for axis in algebra.axes_of(dim))


def _microbatch_dim(layout: Layout, coords: Coords) -> tuple[int, int]:
    """The dim that `mb` splits, and how many blocks a rank's shard has along it, each with all microbatches."""
    index, dim = next((index, dim) for index, dim in enumerate(layout.dims) if _has_time(dim))
    major = dim[: next(i for i, factor in enumerate(dim) if _has_time((factor,)))]
    blocks = algebra.local_size(major, coords)
    return index, 1 if blocks == 0 else blocks


def _unfolded(shape: Shape, dim: int, blocks: int) -> Shape:
    return shape if blocks == 1 else (*shape[:dim], blocks, shape[dim] // blocks, *shape[dim + 1 :])


def _view(builder: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    return value if tensor_of(value).shape == shape else builder.aten("view", value, shape=shape)
