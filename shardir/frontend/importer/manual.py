"""Imports constraints, and makes manual regions a part of the one-device program.

A region is first imported as it was traced, with one rank's shapes between `unstack_ranks` and
`stack_ranks`. `stack_manual_values` then gives each value that differs between ranks a leading dim
for each of its manual axes, which a constraint splits. The region's ops become `aten.map`s.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import Tensor, tensor_type
from shardir.dialects.rules.rule import wrap_dim
from shardir.frontend.importer.core import CoreBuilder, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite
from shardir.frontend.tracing.manual.regions import ESCAPES

_STACK = "shardir.stack_ranks"
_UNSTACK = "shardir.unstack_ranks"


@rewrite("shardir.constrain")
def _constrain(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.insert(ConstrainOp.of(args["x"], args["layout"])).result


@rewrite(_STACK)
def _stack(b: CoreBuilder, args: Args, out: Tensor) -> Sequence[SSAValue]:
    return b.op("call", [args["x"]], [tensor_type(*out)], target=_STACK, axis=args["axis"])


@rewrite(_UNSTACK)
def _unstack(b: CoreBuilder, args: Args, out: Tensor) -> Sequence[SSAValue]:
    return b.op("call", [args["x"]], [tensor_type(*out)], target=_UNSTACK, axis=args["axis"])


class _Stacked(NamedTuple):
    """All ranks' versions of a value, along one leading dim for each of `axes`, which are sorted."""

    value: SSAValue
    axes: Axes = ()

    @property
    def own_shape(self) -> Shape:
        return shape_of(self.value)[len(self.axes) :]


def stack_manual_values(block: Block, draws_along: Mapping[Operation, frozenset[Axis]]) -> None:
    """Replaces the ops on values that differ between ranks by ops on their stacks.

    `draws_along` has the random ops that draw other numbers on each rank, with those ranks' axes.
    """
    stacks: dict[SSAValue, _Stacked] = {}
    replaced: list[Operation] = []
    for op in list(block.ops):
        is_edge = isinstance(op, AtenOp) and op.arg("target") in (_STACK, _UNSTACK)
        if not (is_edge or op in draws_along or any(value in stacks for value in op.operands)):
            continue
        operands = [stacks.get(value, _Stacked(value)) for value in op.operands]
        made = _stacked_results(Builder(op), op, operands, draws_along.get(op, frozenset()))
        for result, stacked in zip(op.results, made, strict=True):
            if stacked.axes:
                stacks[result] = stacked
            else:
                result.replace_all_uses_with(stacked.value)
        replaced.append(op)
    for op in reversed(replaced):
        erase(op)


def _stacked_results(
    b: Builder, op: Operation, operands: Sequence[_Stacked], drawn: frozenset[Axis]
) -> list[_Stacked]:
    if isinstance(op, ConstrainOp):
        return [_pinned(b, operands[0], op.arg("layout").strip()[1:-1].strip())]
    if not isinstance(op, AtenOp):
        sources = (
            value.owner for value, own in zip(op.operands, operands, strict=True) if own.axes
        )
        raise error_at(next(source for source in sources if isinstance(source, Operation)), ESCAPES)
    if op.arg("target") == _UNSTACK:
        return [_unstacked(b, operands[0], Axis(op.arg("axis"), operands[0].own_shape[0]))]
    if op.arg("target") == _STACK:
        return [_restacked(b, operands[0], Axis(op.arg("axis"), shape_of(op.results[0])[0]))]
    if op.name in ("aten.view", "aten.permute", "aten.expand") or _is_roll_along_dims(op):
        return [_moved(b, op, operands[0])]
    axes = tuple(sorted(drawn.union(*(operand.axes for operand in operands))))
    aligned = [_aligned(b, operand, axes) for operand in operands]
    mapped = b.insert(MapOp.of(op, aligned, _sizes(axes)))
    return [_Stacked(result, axes) for result in mapped.results]


def _unstacked(b: Builder, x: _Stacked, axis: Axis) -> _Stacked:
    """Makes the first dim of each rank's value the leading dim of `axis`."""
    axes = tuple(sorted((*x.axes, axis)))
    moved = _move_dim(b, x.value, len(x.axes), axes.index(axis))
    return _pinned(b, _Stacked(moved, axes), ", ".join("?" * (len(x.own_shape) - 1)))


def _restacked(b: Builder, x: _Stacked, axis: Axis) -> _Stacked:
    """Makes the leading dim of `axis` the first dim of each rank's value."""
    others = tuple(other for other in x.axes if other != axis)
    if axis in x.axes:
        return _Stacked(_move_dim(b, x.value, x.axes.index(axis), len(others)), others)
    shared = b.aten("view", x.value, shape=(*_sizes(others), 1, *x.own_shape))
    shape = (*_sizes(others), axis.size, *x.own_shape)
    return _Stacked(b.aten("expand", shared, shape=shape), others)


def _pinned(b: Builder, x: _Stacked, own_dims: str) -> _Stacked:
    """Constrains each leading dim to its axis, and the other dims as `own_dims` spells them."""
    dims = filter(None, [*(axis.name for axis in x.axes), own_dims])
    return x._replace(value=b.insert(ConstrainOp.of(x.value, f"[{', '.join(dims)}]")).result)


def _is_roll_along_dims(op: AtenOp) -> bool:
    return op.name == "aten.roll" and bool(op.arg("dims"))


def _moved(b: Builder, op: AtenOp, x: _Stacked) -> _Stacked:
    """Emits an op that only moves elements as itself, so that the passes still recognise it."""
    count = len(x.axes)
    own_shape = shape_of(op.results[0])
    args = op.args
    value = x.value
    if "dims" in args:
        dims = [count + wrap_dim(dim, len(own_shape)) for dim in args["dims"]]
        args["dims"] = [*range(count), *dims] if op.name == "aten.permute" else dims
    if op.name == "aten.expand" and (added := len(own_shape) - len(x.own_shape)):
        value = b.aten("view", value, shape=(*_sizes(x.axes), *[1] * added, *x.own_shape))
    name = op.name.removeprefix("aten.")
    return x._replace(value=b.aten(name, value, shape=(*_sizes(x.axes), *own_shape), **args))


def _aligned(b: Builder, x: _Stacked, axes: Axes) -> SSAValue:
    """Returns a value with a leading dim for each of `axes`, of size 1 where ranks share it."""
    if x.axes == axes:
        return x.value
    leading = [axis.size if axis in x.axes else 1 for axis in axes]
    return b.aten("view", x.value, shape=(*leading, *x.own_shape))


def _move_dim(b: Builder, value: SSAValue, source: int, target: int) -> SSAValue:
    if source == target:
        return value
    shape = shape_of(value)
    dims = [dim for dim in range(len(shape)) if dim != source]
    dims.insert(target, source)
    return b.aten("permute", value, shape=tuple(shape[dim] for dim in dims), dims=dims)


def _sizes(axes: Axes) -> Shape:
    return tuple(axis.size for axis in axes)
