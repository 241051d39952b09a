"""One rank's attention, where the sequence is split. A kernel counts queries and keys from 0, so the masks move."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import Attribute, SSAValue

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS, Band, Comparison, Masks
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import is_float, tensor_of, tensor_type
from shardir.dialects.sizes import Size, ceildiv, divides, minimum

_ABSORBS_SCORES = {"f32": -(2.0**24), "f64": -(2.0**53)}
"""Adding a score to a bias below this changes next to nothing, by the type that kernels add in."""


def striped(length: Size, axis: Axis) -> Dim:
    """Positions dealt to the ranks in turn, so that each has early and late ones. `axis.size` divides `length`."""
    return algebra.canonical((Factor(length // axis.size), Factor(axis.size, (axis,))))


def ring_of(dim: Dim) -> tuple[Axis, bool] | None:
    """The axis along which a ring can pass keys that are split as `dim` is, and whether they are striped."""
    length, axes = algebra.size_of(dim), algebra.axes_of(dim)
    if len(axes) != 1:
        return None
    if dim == (Factor(length, axes),):
        return axes[0], False
    return (axes[0], True) if divides(axes[0].size, length) and dim == striped(length, axes[0]) else None


@local("attention", "attention_backward")
def _attention(shard: Shard) -> Values | None:
    op = shard.op
    if not shard.is_split("query"):
        if op.arg("hop") is not None:
            raise error_at(op, "a hop of a ring needs a split sequence")
        return None
    if op.arg("context_parallel"):
        raise error_at(op, f"{op.name} needs other ranks' keys, so it has no local form; run expand-attention first")
    return _some_queries(shard) if op.arg("hop") is None else _hop(shard)


def _some_queries(shard: Shard) -> Values | None:
    """The rank has all keys."""
    masks = Masks.of(shard.op, shard.operands)
    if not masks.band.is_bounded:
        return None
    if (queries := shard.single_run("query")) is not None:
        masks = masks._replace(band=masks.band.between(queries.start, 0))
    else:
        masks = masks._replace(band=Band(), comparisons=[*masks.comparisons, *_as_comparisons(shard, masks.band)])
    return _emit(shard, shard.operands[: REQUIRED_OPERANDS[shard.op.name]], masks, shard.types, shard.op.args)


def _as_comparisons(shard: Shard, band: Band) -> list[Comparison[SSAValue]]:
    """A band for queries that are not consecutive."""
    b, keys = shard.builder, shard.size("key")
    rows = b.aten("view", shard.positions("query"), shape=(shard.size("query"), 1))
    columns = b.aten("arange", shape=(keys,), dtype="i64", start=0, end=keys)
    bounds = {"ge": band.lowest, "le": band.highest}
    return [Comparison(name, b.aten("add", rows, other=by), columns) for name, by in bounds.items() if by is not None]


class _Positions(NamedTuple):
    """One rank's part of the sequence, without the padding."""

    start: Size
    size: Size
    step: int

    @property
    def as_slice(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.start + self.size * self.step, "step": self.step}


def _positions(shard: Shard, hop: int) -> _Positions:
    """Of the rank `hop` before this one."""
    if (ring := ring_of(shard.dim("query"))) is None:
        raise error_at(shard.op, "a hop of a ring needs a sequence that one axis splits, in blocks or in stripes")
    (axis, is_striped), length = ring, shard.op.arg("length")
    index = (shard.coords[axis.name] - hop) % axis.size
    if is_striped:
        return _Positions(index, ceildiv(length - index, axis.size), axis.size)
    start = minimum(index * shard.size("query"), length)
    return _Positions(start, minimum(shard.size("query"), length - start), 1)


def _hop(shard: Shard) -> Values:
    """The op on the keys that have arrived, with their columns of the masks."""
    op, b = shard.op, shard.builder
    is_forward = op.name == "aten.attention"
    queries, keys = _positions(shard, 0), _positions(shard, op.arg("hop"))
    operands, masks = list(shard.operands[: REQUIRED_OPERANDS[op.name]]), Masks.of(op, shard.operands)
    if masks.attn_mask is not None and is_float(tensor_of(masks.attn_mask).dtype):
        masks = masks._replace(attn_mask=_rebase_hidden_rows(b, operands, masks.attn_mask, is_forward))
    for at in (1, 2) if is_forward else (2, 3):
        operands[at] = _slice(b, operands[at], 2, _Positions(0, keys.size, 1))

    def columns(mask: Any) -> Any:
        return mask if mask is None or tensor_of(mask).shape[-1:] in ((), (1,)) else _slice(b, mask, -1, keys)

    masks = Masks(
        masks.band.between(queries.start, keys.start, keys.step),
        columns(masks.attn_mask),
        columns(masks.dropout_mask),
        [comparison._replace(by_key=columns(comparison.by_key)) for comparison in masks.comparisons],
    )
    args = {name: value for name, value in op.args.items() if name not in ("hop", "length")} | {"part": op.arg("hop")}
    if is_forward:
        return _emit(shard, operands, masks, shard.types, args)
    differentiated = [*operands[1:4], *masks.operands][: len(shard.types)]
    gradients = _emit(shard, operands, masks, [value.type for value in differentiated], args)
    unpadded = _Positions(0, keys.size, 1)
    places = [(2, unpadded), (2, unpadded), (2, unpadded), (-1, keys)]
    return [_unslice(b, part, whole, *at) for part, whole, at in zip(gradients, shard.types, places, strict=False)]


def _rebase_hidden_rows(b: AtenBuilder, operands: list[SSAValue], bias: SSAValue, is_forward: bool) -> SSAValue:
    """Keeps exact the rows that a bias hides altogether with a finite number, as `finfo.min` does for left padding.

    That number absorbs the scores, so such a row is the mean of the values. It absorbs the log of the count of keys in
    `lse` too, and hops could not be weighed by it. So the forward gets such rows with a query and a bias of zero. The
    backward gets back the `lse` that one kernel would have given. This edits `operands`, and returns the bias to use.
    """
    shape, dtype, _ = tensor_of(bias)
    if not shape or dtype == "f16":
        return bias
    top = b.aten("amax", bias, shape=(*shape[:-1], 1), dim=[len(shape) - 1], keepdim=True)
    is_finite = b.aten("gt", top, other=-math.inf, dtype="i1")
    limit = _ABSORBS_SCORES["f64" if tensor_of(operands[0]).dtype == "f64" else "f32"]
    is_hidden = b.aten("logical_and", b.aten("lt", top, other=limit, dtype="i1"), is_finite)
    offset = b.aten("masked_fill", top, b.aten("logical_not", is_hidden), value=0, dtype=dtype)
    if is_forward:
        operands[0] = b.aten("masked_fill", operands[0], is_hidden, value=0, dtype=tensor_of(operands[0]).dtype)
        return b.aten("sub", bias, offset)
    lse = operands[5]
    operands[5] = b.aten("add", lse, b.aten("view", offset, shape=shape[:-1]), dtype=tensor_of(lse).dtype)
    return bias


def _slice(b: AtenBuilder, value: SSAValue, dim: int, part: _Positions) -> SSAValue:
    shape = list(tensor_of(value).shape)
    if shape[dim] == part.size:
        return value
    shape[dim] = part.size
    return b.aten("slice", value, shape=tuple(shape), dim=dim % len(shape), **part.as_slice)


def _unslice(b: AtenBuilder, gradient: SSAValue, whole: Attribute, dim: int, part: _Positions) -> SSAValue:
    shape, dtype, _ = tensor_of(whole)
    if tensor_of(gradient).shape == shape:
        return gradient
    return b.op("slice_backward", [gradient], [tensor_type(shape, dtype)], dim=dim % len(shape), **part.as_slice)[0]


def _emit(
    shard: Shard, required: Sequence[SSAValue], masks: Masks, types: Sequence[Attribute], args: dict[str, Any]
) -> Sequence[SSAValue]:
    name = shard.op.name.removeprefix("aten.")
    return shard.builder.op(name, [*required, *masks.operands], types, **masks.in_args(args))
