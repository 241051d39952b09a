"""Reads from the masks of an attention which keys a query can see.

That is done for `aten.attention`, and for the softmax of an attention that is written out.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Band, Comparison, Masks
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import always_at_most
from shardir.passes.attention.bias_terms import fill_of, mask_terms_of
from shardir.passes.attention.mask_terms import Term, terms_of, varies_along
from shardir.passes.attention.positions import KEY, QUERY
from shardir.passes.cost.compute import is_product
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.marks import Marks, Positions
from shardir.passes.skipping.row_sets import HostRows, Nonzero, Pattern, Window

_HIDING = -1e9
"""A score of this or less leaves its key a weight of exactly zero."""
_LARGE = 1e4
"""A bias that is made from no larger number cannot stand in for a mask."""
_BOUNDED = ("aten.embedding", "aten.tanh")
_TAME = ("aten.to", "aten.add", "aten.sub", "aten.mul", "aten.neg", "aten.cat", "aten.repeat")


@dataclass
class Hiding:
    """The masks that have been applied to some scores, as far as they can be read."""

    band: Band = field(default_factory=Band)
    keys: list[HostRows] = field(default_factory=list)
    """Booleans by key, such as a padding mask."""
    comparisons: list[Comparison[HostRows]] = field(default_factory=list)
    is_finite: bool = False
    has_unknown: bool = False
    """Whether something else may hide keys too."""

    def extend(self, other: "Hiding") -> None:
        self.band &= other.band
        self.keys += other.keys
        self.comparisons += other.comparisons
        self.is_finite |= other.is_finite
        self.has_unknown |= other.has_unknown


class _Scores(NamedTuple):
    """The shape of some scores, whose last two dims are the queries and the keys."""

    shape: Shape
    examples: Stretch | None
    queries: Positions
    keys: Positions

    def window(self, dim: int) -> Window:
        mark = self.queries if dim == QUERY else self.keys
        return mark.window(Stretch.whole(self.shape, dim))


class Visibility:
    """Reads masks, and remembers which values carry them."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._read: dict[tuple[SSAValue, Window, Window], Hiding] = {}
        self.masks: set[SSAValue] = set()
        """The values that are nothing but a mask. They must be right where they hide, too."""
        self.masked: set[SSAValue] = set()
        """The scores and biases that a mask has been applied to."""

    def of_attention(self, op: AtenOp, queries: Positions, keys: Positions) -> Hiding:
        """Returns what the masks of a fused attention hide."""
        q, k = op.operands[:2] if op.name == "aten.attention" else op.operands[1:3]
        shape = (*tensor_of(q).shape[:3], tensor_of(k).shape[2])
        examples = self._marks.examples.get(q, [None])[0]
        scores = _Scores(shape, examples, queries, keys)
        masks = Masks.of(op)
        hiding = self._from_terms([masks.band, *masks.comparisons], scores)
        if masks.attn_mask is not None:
            hiding.extend(self._of_bias(masks.attn_mask, scores))
        return hiding

    def of_softmax(self, op: AtenOp) -> Pattern | None:
        """Returns the keys that count in a softmax or a maximum over scores, if masks limit them."""
        value = op.operands[0]
        scores = self._as_scores(value)
        if scores is None or op.signature.dim() != len(scores.shape) - 1:
            return None
        if not (scores.window(QUERY).is_whole and scores.window(KEY).is_whole):
            return None
        return pattern_of(self._of_bias(value, scores), scores.queries, scores.keys)

    def _as_scores(self, value: SSAValue) -> _Scores | None:
        shape = tensor_of(value).shape
        marks = self._marks.positions.get(value, {})
        examples = self._marks.examples.get(value, [None])
        if len(marks) != 2 or len(examples) != 1:
            return None
        queries, keys = (marks.get(Stretch.whole(shape, dim)) for dim in (QUERY, KEY))
        return _Scores(shape, examples[0], queries, keys) if queries and keys else None

    def _of_bias(self, value: SSAValue, scores: _Scores) -> Hiding:
        """Returns what is hidden by a value that is added to `scores`, or that is those."""
        key = value, scores.window(QUERY), scores.window(KEY)
        if key not in self._read:
            self._read[key] = self._read_bias(value, scores)
        return self._read[key]

    def _read_bias(self, value: SSAValue, scores: _Scores) -> Hiding:
        op = value.owner
        if found := mask_terms_of(Builder.after(value), value):
            self.masks.add(value)
            hiding = self._from_terms(found.terms, scores)
            hiding.is_finite = found.is_finite
            return hiding
        hiding = Hiding()
        if not isinstance(op, AtenOp) or not (inner := self._inner_biases(op, scores, hiding)):
            return Hiding(has_unknown=_may_hide(value, self._marks.host.from_batch))
        self.masked.add(value)
        for operand, around in inner:
            hiding.extend(self._of_bias(operand, around))
        return hiding

    def _inner_biases(
        self, op: AtenOp, scores: _Scores, hiding: Hiding
    ) -> list[tuple[SSAValue, _Scores]]:
        """Returns the operands whose masks stay in force, and adds the op's own to `hiding`."""
        if op.name in ("aten.to", "aten.expand") or (op.name == "aten.add" and _is_plain_sum(op)):
            return [(operand, scores) for operand in op.operands]
        if op.name == "aten.sub" and _is_plain_sum(op) and not varies_along(op.operands[1], KEY):
            return [(op.operands[0], scores)]  # a softmax does not see such a shift
        if op.name in ("aten.view", "aten.cat"):
            before = self._as_scores(op.operands[0])
            return [(op.operands[0], before)] if before and before[2:] == scores[2:] else []
        if (selection := _selection(op)) is None:
            return []
        condition, is_negated, kept, fill = selection
        self.masks.add(condition)
        terms = _terms_of_condition(condition, is_negated)
        hiding.extend(self._from_terms(terms, scores))
        hiding.is_finite |= fill != float("-inf")
        return [(kept, scores)]

    def _from_terms(self, terms: Sequence[Term], scores: _Scores) -> Hiding:
        hiding = Hiding()
        for term in terms:
            if isinstance(term, Band):
                hiding.band &= term
            elif isinstance(term, Comparison):
                by_query = self._host_rows(term.by_query, scores, QUERY)
                by_key = self._host_rows(term.by_key, scores, KEY)
                if by_query and by_key:
                    hiding.comparisons.append(Comparison(term.relation, by_query, by_key))
                hiding.has_unknown |= not (by_query and by_key)
            elif by_key := self._host_rows(term, scores, KEY):
                hiding.keys.append(by_key)
            else:
                hiding.has_unknown = True
        return hiding

    def _host_rows(self, value: SSAValue, scores: _Scores, dim: int) -> HostRows | None:
        """Returns a host value that varies at most by example and along `dim` of the scores."""
        original = self._marks.host.original(value)
        shape = tensor_of(value).shape
        missing = len(scores.shape) - len(shape)
        examples = positions = None
        for own, size in enumerate(shape):
            stretch = Stretch(own, 1, size)
            if own == len(shape) + dim and size != 1:
                positions = stretch
            elif stretch._replace(dim=own + missing) == scores.examples:
                examples = stretch
            elif size != 1:
                return None
        return original and HostRows(
            original, examples, positions, positions and scores.window(dim)
        )


def pattern_of(hiding: Hiding, queries: Positions, keys: Positions) -> Pattern | None:
    """Returns a pattern that allows all that the masks allow, or None if none is known to.

    A finite mask hides nothing from a query that sees no key. So under one, it must be known which
    queries those are.
    """
    is_self = queries == keys and queries.sequence is keys.sequence
    lowest, highest = hiding.band
    equalities = [each for each in hiding.comparisons if each.relation == "eq"] if is_self else []
    documents = next((each[1:] for each in equalities if each.by_key.window), None)
    if hiding.is_finite:
        bounds = [(lowest, 0), (0, highest)]
        has_diagonal = all(always_at_most(*pair) for pair in bounds if None not in pair)
        band_is_known = has_diagonal if is_self else not hiding.band.is_bounded
        has_others = len(hiding.comparisons) > bool(documents) or hiding.has_unknown
        if has_others or not band_is_known:
            return None
    is_causal = is_self and highest is not None and always_at_most(highest, 0)
    visible = tuple(dict.fromkeys(map(Nonzero, hiding.keys)))
    return Pattern(keys.length, is_self, is_causal, visible, documents, hiding.is_finite)


def _is_plain_sum(op: AtenOp) -> bool:
    return len(op.operands) == 2 and op.arg("alpha", 1) == 1


def _selection(op: AtenOp) -> tuple[SSAValue, bool, SSAValue, float] | None:
    """Reads an op that puts a very low number in the place of some scores.

    It returns the condition, whether that is false where scores stay, those scores, and the number.
    """
    if op.name == "aten.masked_fill" and len(op.operands) == 2:
        kept, condition = op.operands
        fill = op.arg("value")
    elif op.name == "aten.where" and len(op.operands) == 3:
        condition, kept, filler = op.operands
        fill = fill_of(filler)
    else:
        return None
    is_low = type(fill) is float and fill <= _HIDING
    return (condition, op.name == "aten.masked_fill", kept, fill) if is_low and fill else None


def _terms_of_condition(condition: SSAValue, is_negated: bool) -> list[Term]:
    """Returns a condition's terms. Some models make it from an additive mask, as `mask < -1`."""
    b = Builder.after(condition)
    op = condition.owner
    if is_negated and isinstance(op, AtenOp) and len(op.operands) == 1:
        bound = op.arg("other")
        is_below = op.name == "aten.lt" and type(bound) in (int, float) and -_LARGE < bound <= 0
        is_additive = is_float(tensor_of(op.operands[0]).dtype)
        finds_hidden = is_additive and (is_below or op.name == "aten.to")
        if finds_hidden and (found := mask_terms_of(b, op.operands[0])):
            return found.terms
    return terms_of(b, condition, is_negated)


def _may_hide(bias: SSAValue, from_batch: Container[SSAValue]) -> bool:
    """Returns whether a bias could hold a mask that was not recognized.

    Products and learned tables cannot. Floats that come with the batch or the model can, and so can
    whatever is made with a large number, or from the batch by more than sums and products.
    """
    pending = [bias]
    seen = {bias}
    while pending:
        value = pending.pop()
        op = value.owner
        if not isinstance(op, AtenOp) or op.name == "aten.constant":
            if is_float(tensor_of(value).dtype):
                return True
        elif not is_product(op) and op.name not in _BOUNDED:
            may_grow = op.name not in _TAME and not op.definition.view and not _scales(op)
            if _has_large_number(op) or (may_grow and _is_of_floats(op) and value in from_batch):
                return True
            pending += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return False


def _scales(op: AtenOp) -> bool:
    return op.name == "aten.div" and "other" in op.attributes


def _is_of_floats(op: AtenOp) -> bool:
    return is_float(tensor_of(op.results[0]).dtype)


def _has_large_number(op: AtenOp) -> bool:
    numbers = [op.arg(name) for name in ("self", "other", "alpha", "value", "fill_value")]
    numbers = [abs(number) for number in numbers if type(number) in (int, float)]
    is_small_divisor = _scales(op) and any(number < 1 / _LARGE for number in numbers)
    return op.name == "aten.log" or is_small_divisor or any(each >= _LARGE for each in numbers)
