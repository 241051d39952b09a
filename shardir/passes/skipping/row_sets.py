"""Sets of a batch's rows, as formulas that the host evaluates for each batch.

A set is a union of terms, and a term an intersection of literals. The operators drop whatever
another part implies. So the rows that all layers of a model need come out as one formula, and the
layers can share one packed layout. Where a formula would grow without end, a superset stands in.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.sizes import Size, always_at_most
from shardir.passes.skipping.lines import Stretch

_MAX_DEPTH = 3
"""How deep `Reach` may nest. Layers that alternate between unrelated masks would never stop."""


class Window(NamedTuple):
    """The positions from `start` to `start + size`, of examples that are `length` long."""

    length: Size
    start: Size
    size: Size

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and always_at_most(self.length, self.size)

    @property
    def overflows(self) -> bool:
        """Whether it may have an added column, which no set of rows can speak of."""
        return not always_at_most(self.start + self.size, self.length)

    def is_within(self, other: Window) -> bool:
        starts_later = always_at_most(other.start, self.start)
        return starts_later and always_at_most(self.start + self.size, other.start + other.size)


class HostRows(NamedTuple):
    """A value that the host can compute, with the places of its examples and its positions."""

    value: SSAValue
    examples: Stretch | None
    positions: Stretch | None
    window: Window | None
    """The positions that it has, if it has any."""


@dataclass(frozen=True)
class Nonzero:
    """The rows in which some element differs from `zero`, or if `negated`, equals it."""

    of: HostRows
    zero: int = 0
    negated: bool = False


@dataclass(frozen=True)
class Picked:
    """The positions in `window` that each example's indices name."""

    indices: HostRows
    window: Window


@dataclass(frozen=True)
class AnyOf:
    """All rows of the examples that have a row in `rows`."""

    rows: Term


@dataclass(frozen=True)
class Pattern:
    """What is known of the keys that a query sees. It may see fewer.

    The relation is transitive, so the keys of keys are nothing new.
    """

    length: Size
    """That of the keys."""
    is_self: bool
    """Whether the queries and the keys are the same rows."""
    is_causal: bool = False
    keys: tuple[Nonzero, ...] = ()
    """The keys that are not padding."""
    documents: tuple[HostRows, HostRows] | None = None
    """Numbers by query and by key, which must be equal."""
    is_finite: bool = False
    """Whether a query that sees no key attends to all of them."""


@dataclass(frozen=True)
class Reach:
    """The keys that `queries` see. In self-attention the queries themselves count too."""

    pattern: Pattern
    queries: Term


Literal = Window | Nonzero | Picked | AnyOf | Reach
Term = tuple[Literal, ...]


class RowSet:
    """A union of terms. Their order depends only on the program, so all ranks write the same."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.terms = _without_redundant(list(dict.fromkeys(terms)))
        self._key = frozenset(map(frozenset, self.terms))

    @staticmethod
    def of(*literals: Literal) -> RowSet:
        return RowSet([_term(literals)])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, RowSet) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __le__(self, other: RowSet) -> bool:
        """Returns whether the formulas show that this set is a part of `other`."""
        if self == other or other is EVERYTHING:
            return True
        return all(any(_is_within(own, term) for term in other.terms) for own in self.terms)

    def __or__(self, other: RowSet) -> RowSet:
        if other <= self:
            return self
        return other if self <= other else RowSet([*self.terms, *other.terms])

    def __and__(self, other: RowSet) -> RowSet:
        if self <= other:
            return self
        if other <= self:
            return other
        return RowSet(_term((*a, *b)) for a in self.terms for b in other.terms)

    @property
    def is_by_position(self) -> bool:
        """Whether it can have some rows of an example, and lack others."""
        return any(length_of(literal) is not None for term in self.terms for literal in term)

    @property
    def is_selective(self) -> bool:
        """Whether it can lack more of an example than the one row that a shift of labels drops."""
        return bool(self.terms) and all(any(map(_is_selective, term)) for term in self.terms)

    @property
    def has_keys(self) -> bool:
        """Whether it has rows for the sake of the queries that see them."""
        return any(isinstance(literal, Reach) for term in self.terms for literal in term)

    def whole_examples(self) -> RowSet:
        """Returns all rows of the examples that have a row in this set."""
        return RowSet(map(_whole_examples, self.terms)) if self.is_by_position else self

    def reach(self, pattern: Pattern) -> RowSet:
        """Returns the keys that these queries see. In self-attention, that includes the queries."""
        return reduce(or_, (RowSet([_reach(term, pattern)]) for term in self.terms), NOTHING)


def _is_selective(literal: Literal) -> bool:
    if isinstance(literal, Window):
        return literal.size != literal.length - 1
    return length_of(literal) is not None


def length_of(literal: Literal) -> Size | None:
    """Returns the length of a literal's examples, or None if it takes each whole or not at all."""
    match literal:
        case Window():
            return literal.length
        case Nonzero():
            return literal.of.window.length if literal.of.window else None
        case Picked():
            return literal.window.length
        case Reach():
            return literal.pattern.length
        case AnyOf():
            return None


def _term(literals: Iterable[Literal]) -> Term:
    """Returns an intersection without the literals that the others imply."""
    kept = [each for each in dict.fromkeys(literals) if not _is_whole_window(each)]
    for literal in list(kept):
        others = tuple(other for other in kept if other is not literal)
        if _implies(others, literal):
            kept = list(others)
    return tuple(kept)


def _is_whole_window(literal: Literal) -> bool:
    return isinstance(literal, Window) and literal.is_whole


def _without_redundant(terms: list[Term]) -> tuple[Term, ...]:
    for term in list(terms):
        others = [other for other in terms if other is not term]
        if any(_is_within(term, other) for other in others):
            terms = others
    return tuple(terms)


def _is_within(term: Term, other: Term) -> bool:
    return all(_implies(term, literal) for literal in other)


def _implies(term: Term, literal: Literal) -> bool:
    """Returns whether every row of `term` is sure to be in `literal`."""
    if literal in term:
        return True
    match literal:
        case Reach(pattern, queries):
            if pattern.is_self and _is_within(term, queries):
                return True
            alike = (own for own in term if isinstance(own, Reach) and own.pattern == pattern)
            return any(_is_within(own.queries, queries) for own in alike)
        case AnyOf(rows):
            causes = (_cause_of(own) for own in term if isinstance(own, AnyOf | Reach))
            return _is_within(term, rows) or any(_implies(cause, literal) for cause in causes)
        case Window():
            return any(window.is_within(literal) for window in filter(None, map(_window_of, term)))
        case _:
            return False


def _cause_of(literal: AnyOf | Reach) -> Term:
    """Returns rows of which an example must have one, to have any in `literal`."""
    return literal.rows if isinstance(literal, AnyOf) else literal.queries


def _window_of(literal: Literal) -> Window | None:
    """Returns a window outside which the literal has no row."""
    match literal:
        case Window():
            return literal
        case Nonzero():
            return literal.of.window
        case Picked():
            return literal.window
        case _:
            return None


def _split(term: Term) -> tuple[Term, Term]:
    """Returns the literals that take whole examples, and the others."""
    by_example = tuple(literal for literal in term if length_of(literal) is None)
    return by_example, tuple(literal for literal in term if literal not in by_example)


def _whole_examples(term: Term) -> Term:
    by_example, by_position = _split(term)
    limits = [literal for literal in by_position if not isinstance(literal, Window)]
    if len(limits) == 1 and isinstance(limits[0], Reach):
        return _term((*by_example, *_whole_examples(limits[0].queries)))
    return _term((*by_example, AnyOf(by_position))) if limits else by_example


def _reach(term: Term, pattern: Pattern) -> Term:
    by_example, by_position = _split(term)
    if not pattern.is_self:  # then all queries of an example see the same keys
        return _term((*_whole_examples(term), Reach(pattern, ())))
    for literal in by_position:
        if isinstance(literal, Reach) and literal.pattern == pattern:
            return (*by_example, literal)
    if not by_position or _depth(by_position) >= _MAX_DEPTH:
        return _whole_examples(term)
    return (*by_example, Reach(pattern, by_position))


def _depth(term: Term) -> int:
    return max((1 + _depth(each.queries) for each in term if isinstance(each, Reach)), default=0)


EVERYTHING = RowSet([()])
NOTHING = RowSet([])
