"""Cutting and joining along a dim.

The dim is seen as `(pieces, unit)`, where the unit divides every bound. The pieces stay whole and
the unit may be split, so each rank cuts its own part of a fused projection with no communication.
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
    """Runs the slice with bounds that count in this rank's shard."""
    if shard.is_split("group"):
        end = shard.size("group") * shard.op.arg("step")
        return shard.run(start=shard.op.arg("start") or 0, end=end)
    if not shard.is_split("unit"):
        return None
    op = shard.op.signature
    outer = op.outputs[0] if shard.op.name == "aten.slice_backward" else op.inputs[0]
    start, stop = slice_bounds(op, outer[op.dim()])
    unit = shard.global_size("unit")
    held = shard.size("unit")
    return shard.run(start=start // unit * held, end=stop // unit * held)


@define("cat")
def cat(op: Signature) -> Rule:
    dim = op.dim(rank=len(op.outputs[0]))
    # torch lets a tensor of shape `[0]` join one of any shape, so such operands are ignored.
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
    pad = op.args["pad"]
    last = len(op.inputs[0]) - 1
    # `pad` has two amounts for each dim, and begins with the last dim.
    padded = {last - i // 2 for i, amount in enumerate(pad) if amount != 0}
    return along(op, padded, "all" if op.args.get("value", 0) == 0 else ())


def slice_bounds(op: Signature, size: Size) -> tuple[Size, Size]:
    """Returns a slice's `start` and `end`, counted from the front and clamped to `size`.

    A symbolic bound stays as it is where the answer would depend on the symbols' values.
    """

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if always_at_most(size, bound) or always_at_most(MAX_ELEMENTS, bound):
            return size
        if always_at_most(bound, -size):
            return 0
        counts_from_end = always_at_most(bound, -1) and always_at_most(-size, bound)
        return bound + size if counts_from_end else bound

    return position(op.args.get("start"), 0), position(op.args.get("end"), size)


def _sliced(op: Signature, outer: Shape, inner: Shape) -> Rule:
    """Returns the rule of an op between a tensor of shape `outer` and its slice `inner`."""
    dim = op.dim()
    step = op.args.get("step", 1)
    start, stop = slice_bounds(op, outer[dim])
    picked = range(estimate(outer[dim]))[slice(*estimate((start, stop, step)))]
    if len(picked) != estimate(inner[dim]):
        raise op.mismatch()
    if step == 1:
        return _in_units(op, dim, gcd(start, stop, outer[dim], inner[dim]), "all")
    has_whole_groups = inner[dim] * step == outer[dim] and outer[dim] != 0
    if has_whole_groups and (op.args.get("start") or 0) in range(estimate(step)):
        return _interleaved(op, dim, outer)
    return _in_units(op, dim, 1, "all")


def _interleaved(op: Signature, dim: int, outer: Shape) -> Rule:
    """Returns the rule of a slice that takes one of each group of `step` neighbours.

    That is the case where gate and up columns alternate. The groups may be split.
    """

    def labels(shapes: Sequence[Shape]) -> list[list[Label]]:
        return [
            dims_of(shape, {dim: ("group", "member") if shape == outer else "group"})
            for shape in shapes
        ]

    return op.rule((labels(op.inputs), labels(op.outputs)), whole=["member"], linear="all")


def _in_units(op: Signature, dim: int, unit: int, linear: Linear) -> Rule:
    """Returns the rule that sees `dim` of each tensor as `(pieces, unit)`, and may split `unit`."""

    def labels(shape: Shape, pieces: str) -> Sequence[Label]:
        if shape == (0,):
            return [None]
        if unit in (0, 1) or shape[dim] == 0:
            return dims_of(shape, {dim: None})
        return dims_of(shape, {dim: "unit" if shape[dim] == unit else (pieces, "unit")})

    inputs = [labels(shape, f"pieces {i}") for i, shape in enumerate(op.inputs)]
    output = labels(op.outputs[0], "pieces")
    pieces = ["pieces", *(f"pieces {i}" for i in range(len(inputs)))]
    return op.rule((inputs, [output]), whole=pieces, sizes={"unit": unit}, linear=linear)
