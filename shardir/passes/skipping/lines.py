"""Follows a stretch of a dim through one op: given it in one tensor, finds it in the others.

The op's sharding rule says where it goes, and whether the op treats each index on its own. Views
and slices are followed directly, since their rules cut dims into other factors than ours.
"""

import math
from typing import NamedTuple

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import MAX_ELEMENTS, tensor_of
from shardir.dialects.rules.rule import Rule
from shardir.dialects.sizes import Size, always_at_most, divides
from shardir.passes.tiling.rows import ignores_length, is_independent, place_of, tensors_of


class Stretch(NamedTuple):
    """A factor of a dim: `dim` is seen as `outer` x `size` x the rest."""

    dim: int
    outer: Size
    size: Size

    @staticmethod
    def whole(shape: Shape, dim: int) -> "Stretch":
        return Stretch(dim % len(shape), 1, shape[dim])

    def is_before(self, other: "Stretch") -> bool:
        """Returns whether it would end before `other` begins, if both were in one dim."""
        return divides(self.outer * self.size, other.outer)

    def overlaps(self, other: "Stretch") -> bool:
        return self.dim == other.dim and not self.is_before(other) and not other.is_before(self)


class Slice(NamedTuple):
    """The part of a line that the smaller tensor of a slice has."""

    inner: int
    """The index of that tensor among the op's."""
    start: Size
    size: Size


class Line(NamedTuple):
    """One stretch in each of an op's operands and results, or None where a tensor lacks it."""

    stretches: tuple[Stretch | None, ...]
    is_independent: bool
    """Whether each index gives its own part of the results, or its own term of a sum."""
    slice: Slice | None = None


class Lines:
    """Follows stretches, and remembers the answers for the ops that share a rule."""

    def __init__(self) -> None:
        self._known: dict[tuple[Rule, int, Stretch, bool], Line] = {}

    def through(self, op: AtenOp, index: int, stretch: Stretch, may_slice: bool = False) -> Line:
        """Returns the line through `stretch` of the op's tensor at `index`.

        With `may_slice`, it goes on through a slice of that very dim, or a column that is added to
        it, where it changes its size.
        """
        key = op.rule, index, stretch, may_slice
        if key not in self._known:
            resize = _through_cat if op.name == "aten.cat" else _through_slice
            line = resize(op, index, stretch) if may_slice else None
            follow = _through_view if op.name == "aten.view" else _through_rule
            self._known[key] = line or follow(op, index, stretch) or _dead_end(op, index, stretch)
        return self._known[key]


def _dead_end(op: AtenOp, index: int, stretch: Stretch) -> Line:
    count = len(tensors_of(op))
    return Line(tuple(stretch if other == index else None for other in range(count)), False)


def _holds(outer: Size, size: Size, inner_outer: Size, inner_size: Size) -> bool:
    """Returns whether one run of factors contains another. Each has its `outer` and its size."""
    return divides(outer, inner_outer) and divides(inner_outer * inner_size, outer * size)


def _through_rule(op: AtenOp, index: int, stretch: Stretch) -> Line | None:
    rule = op.rule
    tensors = (*rule.operands, *rule.results)
    for factor in tensors[index][stretch.dim]:
        place = place_of(rule, tensors[index], factor)
        assert place is not None
        if place.dim != stretch.dim:  # the tensor has the factor twice, as a diagonal does
            return None
        if _holds(place.outer, rule.sizes[factor], stretch.outer, stretch.size):
            within = stretch.outer // place.outer
            places = (place_of(rule, factors, factor) for factors in tensors)
            stretches = (at and Stretch(at.dim, at.outer * within, stretch.size) for at in places)
            is_free = is_independent(rule, factor) and ignores_length(op, factor)
            return Line(tuple(stretches), is_free)
    return None


def _through_view(op: AtenOp, index: int, stretch: Stretch) -> Line | None:
    shapes = [tensor_of(value).shape for value in tensors_of(op)]
    outer = math.prod(shapes[index][: stretch.dim]) * stretch.outer
    before = 1
    for dim, size in enumerate(shapes[1 - index]):
        if _holds(before, size, outer, stretch.size):
            other = Stretch(dim, outer // before, stretch.size)
            return Line((other, stretch) if index else (stretch, other), True)
        before *= size
    return None


def _through_slice(op: AtenOp, index: int, stretch: Stretch) -> Line | None:
    if op.name not in ("aten.slice", "aten.slice_backward") or op.arg("step", 1) != 1:
        return None
    shapes = [tensor_of(value).shape for value in tensors_of(op)]
    dim = op.arg("dim", 0) % len(shapes[0])
    inner = 1 if op.name == "aten.slice" else 0
    size = shapes[inner][dim]
    start = _start_of(op, shapes[1 - inner][dim], size)
    if stretch != Stretch.whole(shapes[index], dim) or start is None or size == 0:
        return None
    stretches = (None if shape[dim] == 1 else Stretch.whole(shape, dim) for shape in shapes)
    return Line(tuple(stretches), True, Slice(inner, start, size))


def _through_cat(op: AtenOp, index: int, stretch: Stretch) -> Line | None:
    """Follows the keys of scores that get one more column, as for an attention sink."""
    shapes = [tensor_of(value).shape for value in tensors_of(op)]
    adds_column = len(shapes) == 3 and len(shapes[0]) > 2 and shapes[1] == (*shapes[0][:-1], 1)
    if not adds_column or index == 1 or stretch != Stretch.whole(shapes[index], -1):
        return None
    return Line((Stretch.whole(shapes[0], -1), None, Stretch.whole(shapes[2], -1)), True)


def _start_of(op: AtenOp, length: Size, size: Size) -> Size | None:
    """Returns where a slice of `size` starts, or None if that is no simple expression."""
    start = 0 if op.arg("start") is None else op.arg("start")
    end = op.arg("end")
    if end is None or always_at_most(length, end) or always_at_most(MAX_ELEMENTS, end):
        return length - size
    if always_at_most(0, start):
        return start
    return length + end - size if always_at_most(end, -1) else None
