"""The local lowering of attention, for a rank that holds only some of the queries.

A kernel counts its queries and keys from 0, so the masks must be moved to the rank's positions. The
rank has either all the keys, or in one hop of a ring those of one other rank.
"""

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
"""For each dtype that kernels add in, a bias below which adding a score changes next to nothing."""


def striped(length: Size, axis: Axis) -> Dim:
    """Returns a dim whose positions are dealt to the ranks in turn.

    Each rank then has early and late ones. `axis.size` must divide `length`.
    """
    return algebra.canonical((Factor(length // axis.size), Factor(axis.size, (axis,))))


def ring_of(dim: Dim) -> tuple[Axis, bool] | None:
    """Returns the axis of a ring for keys that are split as `dim` is, and whether they are striped.

    It returns None unless one axis splits the dim, in blocks or in stripes.
    """
    length = algebra.size_of(dim)
    axes = algebra.axes_of(dim)
    if len(axes) != 1:
        return None
    (axis,) = axes
    if dim == (Factor(length, axes),):
        return axis, False
    if divides(axis.size, length) and dim == striped(length, axis):
        return axis, True
    return None


@local("attention", "attention_backward")
def _attention(shard: Shard) -> Values | None:
    op = shard.op
    if not shard.is_split("query"):
        if op.arg("hop") is not None:
            raise error_at(op, "a hop of a ring needs a split sequence")
        return None
    if op.arg("context_parallel"):
        raise error_at(
            op,
            f"{op.name} needs other ranks' keys, so it has no local form; "
            "run expand-attention first",
        )
    return _some_queries(shard) if op.arg("hop") is None else _hop(shard)


def _some_queries(shard: Shard) -> Values | None:
    """Emits attention for a rank that has some of the queries, and all the keys."""
    masks = Masks.of(shard.op, shard.operands)
    if not masks.band.is_bounded:
        return None
    queries = shard.single_run("query")
    if queries is not None:
        masks = masks._replace(band=masks.band.between(queries.start, 0))
    else:
        comparisons = [*masks.comparisons, *_as_comparisons(shard, masks.band)]
        masks = masks._replace(band=Band(), comparisons=comparisons)
    required = shard.operands[: REQUIRED_OPERANDS[shard.op.name]]
    return _emit(shard, required, masks, shard.types, shard.op.args)


def _as_comparisons(shard: Shard, band: Band) -> list[Comparison[SSAValue]]:
    """Returns a band as comparisons of positions, which also suit queries that have gaps."""
    b = shard.builder
    keys = shard.size("key")
    rows = b.aten("view", shard.positions("query"), shape=(shard.size("query"), 1))
    columns = b.aten("arange", shape=(keys,), dtype="i64", start=0, end=keys)
    bounds = {"ge": band.lowest, "le": band.highest}
    return [
        Comparison(relation, b.aten("add", rows, other=bound), columns)
        for relation, bound in bounds.items()
        if bound is not None
    ]


class _Positions(NamedTuple):
    """One rank's part of the sequence, without the padding."""

    start: Size
    size: Size
    step: int

    @property
    def as_slice(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.start + self.size * self.step, "step": self.step}


def _positions(shard: Shard, hop: int) -> _Positions:
    """Returns the positions of the rank that comes `hop` before this one in the ring."""
    ring = ring_of(shard.dim("query"))
    if ring is None:
        raise error_at(
            shard.op,
            "a hop of a ring needs a sequence that one axis splits, in blocks or in stripes",
        )
    axis, is_striped = ring
    length = shard.op.arg("length")
    index = (shard.coords[axis.name] - hop) % axis.size
    if is_striped:
        return _Positions(index, ceildiv(length - index, axis.size), axis.size)
    start = minimum(index * shard.size("query"), length)
    return _Positions(start, minimum(shard.size("query"), length - start), 1)


def _hop(shard: Shard) -> Values:
    """Emits attention on the keys that have arrived in one hop of a ring."""
    op = shard.op
    b = shard.builder
    is_forward = op.name == "aten.attention"
    queries = _positions(shard, 0)
    keys = _positions(shard, op.arg("hop"))
    unpadded = _Positions(0, keys.size, 1)
    operands = list(shard.operands[: REQUIRED_OPERANDS[op.name]])
    masks = Masks.of(op, shard.operands)
    if masks.attn_mask is not None and is_float(tensor_of(masks.attn_mask).dtype):
        bias = _rebase_hidden_rows(b, operands, masks.attn_mask, is_forward)
        masks = masks._replace(attn_mask=bias)
    keys_and_values = (1, 2) if is_forward else (2, 3)
    for at in keys_and_values:
        operands[at] = _slice(b, operands[at], 2, unpadded)
    masks = _masks_between(b, masks, queries, keys)
    args = {name: value for name, value in op.args.items() if name not in ("hop", "length")}
    args["part"] = op.arg("hop")
    if is_forward:
        return _emit(shard, operands, masks, shard.types, args)

    # The gradients are those of the query, the key, the value and perhaps the bias.
    differentiated = [*operands[1:4], *masks.operands][: len(shard.types)]
    gradients = _emit(shard, operands, masks, [value.type for value in differentiated], args)
    places = [(2, unpadded), (2, unpadded), (2, unpadded), (-1, keys)]
    return [
        _unslice(b, gradient, whole, dim, part)
        for gradient, whole, (dim, part) in zip(gradients, shard.types, places, strict=False)
    ]


def _masks_between(b: AtenBuilder, masks: Masks, queries: _Positions, keys: _Positions) -> Masks:
    """Returns the masks for one rank's queries and another's keys, by slicing their columns."""

    def columns(mask: Any) -> Any:
        if mask is None:
            return None
        is_same_for_all_keys = tensor_of(mask).shape[-1:] in ((), (1,))
        return mask if is_same_for_all_keys else _slice(b, mask, -1, keys)

    return Masks(
        band=masks.band.between(queries.start, keys.start, keys.step),
        attn_mask=columns(masks.attn_mask),
        dropout_mask=columns(masks.dropout_mask),
        comparisons=[each._replace(by_key=columns(each.by_key)) for each in masks.comparisons],
    )


def _rebase_hidden_rows(
    b: AtenBuilder, operands: list[SSAValue], bias: SSAValue, is_forward: bool
) -> SSAValue:
    """Returns the bias for a hop, and edits `operands`, so that fully hidden rows stay exact.

    A bias may hide a whole row with a finite number, as `finfo.min` does for left padding. That
    number absorbs the scores, so such a row is the mean of the values. It also absorbs the log of
    the count of keys in `lse`, and then hops could not be weighed by it. So the forward gets such
    rows with a query and a bias of zero. The backward gets back the `lse` that one kernel would
    have given.
    """
    shape, dtype, _ = tensor_of(bias)
    if not shape or dtype == "f16":  # no finite f16 is large enough to absorb a score
        return bias
    top = b.aten("amax", bias, shape=(*shape[:-1], 1), dim=[len(shape) - 1], keepdim=True)
    is_finite = b.aten("gt", top, other=-math.inf, dtype="i1")
    limit = _ABSORBS_SCORES["f64" if tensor_of(operands[0]).dtype == "f64" else "f32"]
    absorbs = b.aten("lt", top, other=limit, dtype="i1")
    is_hidden = b.aten("logical_and", absorbs, is_finite)
    offset = b.masked_fill(top, b.aten("logical_not", is_hidden), 0)
    if is_forward:
        operands[0] = b.masked_fill(operands[0], is_hidden, 0)
        return b.aten("sub", bias, offset)
    lse = operands[5]
    offset = b.aten("view", offset, shape=shape[:-1])
    operands[5] = b.aten("add", lse, offset, dtype=tensor_of(lse).dtype)
    return bias


def _slice(b: AtenBuilder, value: SSAValue, dim: int, part: _Positions) -> SSAValue:
    shape = list(tensor_of(value).shape)
    if shape[dim] == part.size:
        return value
    shape[dim] = part.size
    return b.aten("slice", value, shape=tuple(shape), dim=dim % len(shape), **part.as_slice)


def _unslice(
    b: AtenBuilder, gradient: SSAValue, whole: Attribute, dim: int, part: _Positions
) -> SSAValue:
    """Undoes `_slice` for a gradient, with zeros at the other positions."""
    shape, dtype, _ = tensor_of(whole)
    if tensor_of(gradient).shape == shape:
        return gradient
    types = [tensor_type(shape, dtype)]
    return b.op("slice_backward", [gradient], types, dim=dim % len(shape), **part.as_slice)[0]


def _emit(
    shard: Shard,
    required: Sequence[SSAValue],
    masks: Masks,
    types: Sequence[Attribute],
    args: dict[str, Any],
) -> Sequence[SSAValue]:
    """Emits the shard's op again, with other operands and masks."""
    name = shard.op.name.removeprefix("aten.")
    return shard.builder.op(name, [*required, *masks.operands], types, **masks.in_args(args))
