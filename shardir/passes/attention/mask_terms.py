"""Reads a boolean mask as a conjunction of terms, from the ops that make it.

For example, `(key <= query) & padding[:, None, :]` has two terms: a causal band, and a tensor with
one row. Neither needs an element for each score.
"""

from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Size, always_at_most
from shardir.passes.attention.positions import KEY, QUERY, Linear, linear_form, sides_of

Term = Band | Comparison[SSAValue] | SSAValue
"""A value is a boolean tensor of no known structure. Every term broadcasts to the mask."""

_AND = ("aten.bitwise_and", "aten.logical_and", "aten.__and__", "aten.mul")
_OR = ("aten.bitwise_or", "aten.logical_or", "aten.__or__")
_NOT = ("aten.bitwise_not", "aten.logical_not")
_NEGATED = {"eq": "ne", "ne": "eq", "le": "gt", "gt": "le", "lt": "ge", "ge": "lt"}
_MIRRORED = {"eq": "eq", "le": "ge", "ge": "le", "lt": "gt", "gt": "lt"}


def terms_of(b: AtenBuilder, mask: SSAValue, negated: bool = False) -> list[Term]:
    """Returns terms that all hold exactly where `mask` is true, or if `negated`, false."""
    op = mask.owner
    terms = _terms_of_op(b, op, negated) if isinstance(op, AtenOp) else None
    if terms is not None:
        return terms
    return [b.aten("logical_not", mask) if negated else mask]


def varies_along(value: SSAValue, dim: int) -> bool:
    """Returns whether a value has a size other than 1 along `QUERY` or `KEY`."""
    return (1, 1, *tensor_of(value).shape)[dim] != 1


def _terms_of_op(b: AtenBuilder, op: AtenOp, negated: bool) -> list[Term] | None:
    """Returns the terms of an op's result, or None if the op shows no structure."""
    name = op.name.removeprefix("aten.")
    if name in _NEGATED:
        return _compared(op, _NEGATED[name] if negated else name)
    if name == "full":
        return [] if op.arg("fill_value") == (not negated) else None
    if bands := _nonzero(op.results[0]):
        return outside(bands) if negated else [*bands]
    if not op.operands or any(tensor_of(operand).dtype != "i1" for operand in op.operands):
        return None
    if op.name in (_OR if negated else _AND) and len(op.operands) == 2:
        return [term for operand in op.operands for term in terms_of(b, operand, negated)]
    if op.name in _NOT:
        return terms_of(b, op.operands[0], not negated)
    if name in ("expand", "to"):
        return terms_of(b, op.operands[0], negated)
    if name in ("tril", "triu") and not negated and is_matrix(op.results[0]):
        return [triangle(op), *terms_of(b, op.operands[0])]
    return through_view(b, op, terms_of(b, op.operands[0], negated)) if name == "view" else None


def _nonzero(value: SSAValue) -> list[Band] | None:
    """Returns the bands in which a value is not zero, if `tril` and `triu` cut it from ones."""
    op = value.owner
    if not isinstance(op, AtenOp):
        return None
    if op.name == "aten.full":
        return [] if op.arg("fill_value") == 1 else None
    if op.name not in ("aten.to", "aten.tril", "aten.triu"):
        return None
    bands = _nonzero(op.operands[0])
    if bands is None or op.name == "aten.to":
        return bands
    return [*bands, triangle(op)] if is_matrix(value) else None


def outside(bands: list[Band]) -> list[Term] | None:
    """Returns the complement of some bands, if it is a band: only that of one triangle is."""
    match bands:
        case [(None, highest)] if highest is not None:
            return [Band(highest + 1, None)]
        case [(lowest, None)] if lowest is not None:
            return [Band(None, lowest - 1)]
        case _:
            return None


def is_matrix(value: SSAValue) -> bool:
    """Returns whether a value has several rows and columns.

    A triangle of one row or one column is no band once it is broadcast.
    """
    return varies_along(value, QUERY) and varies_along(value, KEY)


def triangle(op: AtenOp) -> Band:
    """Returns the band that a `tril` or a `triu` keeps."""
    diagonal = op.arg("diagonal", 0)
    return Band(None, diagonal) if op.name == "aten.tril" else Band(diagonal, None)


def through_view(b: AtenBuilder, op: AtenOp, terms: list[Term]) -> list[Term] | None:
    """Returns the terms of a view's result, from those of its operand.

    It gives None unless the view reshapes only the dims before the scores'.
    """
    source, target = ((1, 1, *tensor_of(value).shape) for value in (op.operands[0], op.results[0]))
    if source[QUERY:] != target[QUERY:]:
        return None

    def view(value: SSAValue) -> SSAValue:
        shape = (1, 1, *tensor_of(value).shape)
        if all(size == 1 for size in shape[:QUERY]):
            return b.aten("view", value, shape=shape[QUERY:])
        spread = b.aten("expand", value, shape=(*source[2:QUERY], *shape[QUERY:]))
        return b.aten("view", spread, shape=(*target[2:QUERY], *shape[QUERY:]))

    def viewed(term: Term) -> Term:
        if isinstance(term, Comparison):
            return Comparison(term.relation, view(term.by_query), view(term.by_key))
        return term if isinstance(term, Band) else view(term)

    return list(map(viewed, terms))


def _compared(op: AtenOp, relation: str) -> list[Term] | None:
    """Reads `left RELATION right` as bands, or as one number by key against one by query."""
    if relation == "ne":
        return None
    left, right = sides_of(op)
    if relation == "ge" and right == 0 and _is_never_negative(left):
        return []
    if bands := _as_bands(left, relation, right):
        return bands
    if not isinstance(right, SSAValue):
        return None
    if any(is_float(tensor_of(side).dtype) for side in (left, right)):
        return None
    left = _unexpanded(left)
    right = _unexpanded(right)
    for name, by_key, by_query in ((relation, left, right), (_MIRRORED[relation], right, left)):
        if _is_only_along(by_key, KEY) and _is_only_along(by_query, QUERY):
            return [Comparison(name, by_query, by_key)]
    return None


def _is_never_negative(value: SSAValue) -> bool:
    form = linear_form(value)
    numbers = (form.constant, *form.slopes.values()) if form else (-1,)
    return all(always_at_most(0, number) for number in numbers)


def _as_bands(left: SSAValue, relation: str, right: SSAValue | Size | float) -> list[Term] | None:
    """Reads a comparison of positions. `abs(x) <= y` is the two bands `x <= y` and `-x <= y`."""
    signs = (1,)
    maker = left.owner
    if isinstance(maker, AtenOp) and maker.name == "aten.abs" and relation in ("le", "lt"):
        left = maker.operands[0]
        signs = (1, -1)
    inner = linear_form(left)
    bound = linear_form(right)
    if inner is None or bound is None:
        return None
    bands = [_band(Linear({}).plus(inner, sign).plus(bound, -1), relation) for sign in signs]
    return [band for band in bands if band] if all(bands) else None


def _band(difference: Linear, relation: str) -> Band | None:
    """Returns the band where `difference RELATION 0`, if it depends on `key - query` alone."""
    if difference.slopes == {KEY: -1, QUERY: 1}:
        difference = Linear({}).plus(difference, -1)
        relation = _MIRRORED[relation]
    if difference.slopes != {KEY: 1, QUERY: -1}:
        return None
    at = -difference.constant
    lowest = {"eq": at, "ge": at, "gt": at + 1}.get(relation)
    highest = {"eq": at, "le": at, "lt": at - 1}.get(relation)
    return Band(lowest, highest)


def _is_only_along(value: SSAValue, dim: int) -> bool:
    other = QUERY if dim == KEY else KEY
    return varies_along(value, dim) and not varies_along(value, other)


def _unexpanded(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, AtenOp) and value.owner.name == "aten.expand":
        value = value.owner.operands[0]
    return value
