"""Cutting and joining along a dim.

The dim is seen as `(pieces, unit)`, where the unit divides every bound. The pieces stay whole and the unit may be
split, so each rank cuts its own part of a fused projection with no communication.
"""

from collections.abc import Sequence

from shardir.dialects.aten.labels import along, dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import MAX_ELEMENTS
from shardir.dialects.rules.rule import Label, Linear, Rule, Signature
from shardir.dialects.sizes import Size, always_at_most, estimate, gcd


@define("slice.Tensor", view=True)
def slice_(op: Signature) -> Rule:
    return _sliced(op, op.inputs[0], op.outputs[0])


@define("slice_backward", shape_arg="input_sizes")
def slice_backward(op: Signature) -> Rule:
    return _sliced(op, op.outputs[0], op.inputs[0])


@define("slice_scatter")
def slice_scatter(op: Signature) -> Rule:
    return _sliced(op, op.inputs[0], op.inputs[1])


@local("slice", "slice_backward", "slice_scatter")
def rescale_bounds(shard: Shard) -> Values | None:
    if shard.is_split("group"):
        return shard.run(start=shard.op.arg("start") or 0, end=shard.size("group") * shard.op.arg("step"))
    if not shard.is_split("unit"):
        return None
    op, rule = shard.op.signature, shard.assignment.rule
    outer = op.outputs[0] if shard.op.name == "aten.slice_backward" else op.inputs[0]
    start, stop = _bounds(op, outer[op.dim()])
    unit, held = rule.sizes[rule.names["unit"]], shard.size("unit")
    return shard.run(start=start // unit * held, end=stop // unit * held)


@define("cat")
def cat(op: Signature) -> Rule:
    """Operands of shape `[0]` are ignored, since torch lets such a tensor join one of any shape."""
    dim = op.dim(rank=len(op.outputs[0]))
    filled = [i for i, shape in enumerate(op.inputs) if shape != (0,)]
    lengths = [op.inputs[i][dim] for i in filled]
    if estimate(sum(lengths)) != estimate(op.outputs[0][dim]):
        raise op.mismatch()
    return _in_units(op, dim, gcd(*lengths, op.outputs[0][dim]), [filled])


@define("stack")
def stack(op: Signature) -> Rule:
    dim = op.dim(rank=len(op.outputs[0]))
    if op.outputs[0][dim] != len(op.inputs):
        raise op.mismatch()
    dims = dims_of(op.outputs[0])
    return op.rule(([dims[:dim] + dims[dim + 1 :]] * len(op.inputs), [dims]), linear="all")


@define("constant_pad_nd")
def constant_pad_nd(op: Signature) -> Rule:
    pad, last = op.args["pad"], len(op.inputs[0]) - 1
    padded = {last - i // 2 for i, amount in enumerate(pad) if amount != 0}
    return along(op, padded, "all" if op.args.get("value", 0) == 0 else ())


def _bounds(op: Signature, size: Size) -> tuple[Size, Size]:
    """`start` and `end`, counted from the front and clamped, as far as that is the same for every size."""

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if always_at_most(size, bound) or always_at_most(MAX_ELEMENTS, bound):
            return size
        if always_at_most(bound, -size):
            return 0
        return bound + size if always_at_most(bound, -1) and always_at_most(-size, bound) else bound

    return position(op.args.get("start"), 0), position(op.args.get("end"), size)


def _sliced(op: Signature, outer: Shape, inner: Shape) -> Rule:
    dim, step = op.dim(), op.args.get("step", 1)
    start, stop = _bounds(op, outer[dim])
    if len(range(estimate(outer[dim]))[slice(*estimate((start, stop, step)))]) != estimate(inner[dim]):
        raise op.mismatch()
    if step != 1 and inner[dim] * step == outer[dim] != 0 and (op.args.get("start") or 0) in range(estimate(step)):
        return _interleaved(op, dim, outer)
    return _in_units(op, dim, gcd(start, stop, outer[dim], inner[dim]) if step == 1 else 1, "all")


def _interleaved(op: Signature, dim: int, outer: Shape) -> Rule:
    """One of each group of `step` neighbours, as where gate and up columns alternate. The groups may be split."""

    def labels(shapes: Sequence[Shape]) -> list[list[Label]]:
        return [dims_of(shape, {dim: ("group", "member") if shape == outer else "group"}) for shape in shapes]

    return op.rule((labels(op.inputs), labels(op.outputs)), whole=["member"], linear="all")


def _in_units(op: Signature, dim: int, unit: int, linear: Linear) -> Rule:
    def labels(shape: Shape, pieces: str) -> Sequence[Label]:
        if shape == (0,):
            return [None]
        cut = None if unit in (0, 1) or shape[dim] == 0 else "unit" if shape[dim] == unit else (pieces, "unit")
        return dims_of(shape, {dim: cut})

    inputs = [labels(shape, f"pieces {i}") for i, shape in enumerate(op.inputs)]
    pieces = ["pieces", *(f"pieces {i}" for i in range(len(inputs)))]
    return op.rule((inputs, [labels(op.outputs[0], "pieces")]), whole=pieces, sizes={"unit": unit}, linear=linear)
