"""The algebra of one dimension, which says which of its indices each rank holds.

A dim is a product of factors, major first. Each factor is cut by its axes as `torch.chunk` cuts,
one axis within another. In `(3, 32:tp)` the dim is 3 x 32 and `tp` cuts each 32, so the first of
two ranks holds the indices 0-15, 32-47 and 64-79.

The dims that this module makes are in canonical form, so that two compare equal when they give each
rank the same indices. With symbolic sizes, dims that compare equal do so at every size.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardir.dialects.dist.mesh import Axis, Coords
from shardir.dialects.sizes import Size, chunk, chunk_start, divides, gcd
from shardir.dialects.sizes import divisors as divisors
from shardir.support.caches import shape_cache

Axes = tuple[Axis, ...]
"""Axes of a mesh, the major one first."""


@dataclass(frozen=True)
class Span:
    """Consecutive indices, as in a `range`, but with bounds that may be symbolic."""

    start: Size
    size: Size

    @property
    def stop(self) -> Size:
        return self.start + self.size


class Factor(NamedTuple):
    """One term of a dim's product, with the axes that cut it, outermost first."""

    size: Size
    axes: Axes = ()

    def held(self, coords: Coords) -> Span:
        """Returns the indices of this factor that the rank at `coords` holds."""
        start = 0
        size = self.size
        for axis in self.axes:
            start += chunk_start(size, axis.size, coords[axis.name])
            size = chunk(size, axis.size, coords[axis.name])
        return Span(start, size)

    def local_size(self, coords: Coords) -> Size:
        size = self.size
        for axis in self.axes:
            size = chunk(size, axis.size, coords[axis.name])
        return size

    def span(self, coords: Coords) -> range:
        """Returns `held` as a `range`. The factor must have a fixed size."""
        held = self.held(coords)
        return range(held.start, held.stop)


Dim = tuple[Factor, ...]
"""How one dim is split: its factors, the major one first."""


def whole(size: int) -> Dim:
    """Returns a dim that no axis splits."""
    return (Factor(size),)


def size_of(dim: Dim) -> int:
    return math.prod(factor.size for factor in dim)


def axes_of(dim: Dim) -> Axes:
    """Returns the axes that split a dim, the major one first."""
    return tuple(axis for factor in dim for axis in factor.axes)


def local_size(dim: Dim, coords: Coords) -> int:
    return math.prod(factor.local_size(coords) for factor in dim)


def single_run(dim: Dim, coords: Coords) -> Span | None:
    """Returns the indices held at `coords`, if they are consecutive."""
    last_split = max((i for i, factor in enumerate(dim) if factor.axes), default=0)
    if any(factor.local_size(coords) != 1 for factor in dim[:last_split]):
        return None
    start = 0
    for factor in dim:
        start = start * factor.size + factor.held(coords).start
    return Span(start, local_size(dim, coords))


def runs(dim: Dim, coords: Coords) -> list[range]:
    """Returns the indices held at `coords`, as ascending runs of consecutive ones.

    A shard stores its runs back to back. The sizes must be fixed.
    """
    if not local_size(dim, coords):
        return []
    # A last factor that is whole only makes each run longer.
    stride = 1 if dim[-1].axes or len(dim) == 1 else dim[-1].size
    *outer, inner = list(dim if stride == 1 else dim[:-1])
    blocks = [0]
    for factor in outer:
        blocks = [block * factor.size + index for block in blocks for index in factor.span(coords)]
    span = inner.span(coords)
    offsets = [block * inner.size for block in blocks]
    return [range((at + span.start) * stride, (at + span.stop) * stride) for at in offsets]


def format_dim(dim: Dim) -> str:
    """Returns a dim in the bracket notation: `_`, `dp*tp` or `(3, 32:tp)`."""
    if len(dim) == 1:
        return format_axes(dim[0].axes) or "_"
    factors = (f"{size}:{format_axes(axes)}" if axes else str(size) for size, axes in dim)
    return f"({', '.join(factors)})"


def format_axes(axes: Iterable[Axis]) -> str:
    return "*".join(axis.name for axis in axes)


@shape_cache
def canonical(dim: Dim) -> Dim:
    """Returns the one spelling that all dims share which give each rank the same indices.

    It drops axes and factors of size 1, and merges factors wherever no rank's indices change. With
    two ranks along `tp`, `(4:tp, 8)` becomes `32:tp`.
    """
    if size_of(dim) == 0:
        return whole(0)
    merged: list[Factor] = []
    for size, axes in dim:
        factor = Factor(size, tuple(axis for axis in axes if axis.size > 1))
        if factor != Factor(1):
            _append(merged, factor)
    return tuple(merged) or whole(1)


def join(dims: Iterable[Dim]) -> Dim:
    """Returns the dim that flattening `dims` into one gives."""
    return canonical(tuple(itertools.chain.from_iterable(dims)))


@shape_cache
def cut(dim: Dim, sizes: tuple[int, ...]) -> tuple[Dim, ...] | None:
    """Returns `dim` unflattened to `sizes`, which undoes `join`.

    It returns None if some rank's indices would not form a box in the new dims.
    """
    if not axes_of(dim):
        return tuple(whole(size) for size in sizes)
    if len(sizes) == 1:
        return (dim,)
    for major, minor in _cuts(dim, sizes[0]):
        if join((major, minor)) == dim and (rest := cut(minor, sizes[1:])):
            return (major, *rest)
    return None


@shape_cache
def without(dim: Dim, axes: frozenset[Axis]) -> Dim:
    """Returns `dim` with `axes` gathered.

    An axis that was nested in one of them keeps its indices where it can. With two ranks along
    each axis, `8:dp*tp` without `dp` is `(2, 4:tp)`.
    """
    factors: list[Factor] = []
    for size, own in dim:
        if _is_even(Factor(size, own)):
            # An even split is a product with a factor for each axis, so each can go alone.
            for axis in own:
                factors.append(Factor(axis.size, () if axis in axes else (axis,)))
                size //= axis.size
            factors.append(Factor(size))
        else:
            factors.append(Factor(size, tuple(axis for axis in own if axis not in axes)))
    return canonical(tuple(factors))


@shape_cache
def contains(outer: Dim, inner: Dim) -> bool:
    """Returns whether every rank can slice its part of `inner` out of its part of `outer`."""
    if not axes_of(outer):
        return True
    extra = frozenset(axes_of(inner)) - frozenset(axes_of(outer))
    # An uneven split cannot be reordered, so there the extra axes must be the innermost.
    is_nested = all(_come_last(extra, factor.axes) or _is_even(factor) for factor in inner)
    return is_nested and without(inner, extra) == outer


def subdivisions(dim: Dim, axes: Axes) -> list[Dim]:
    """Returns each way to cut every rank's part of `dim` further with `axes`.

    There is one for each factor, major first, in which the axes then nest.
    """
    return [
        canonical((*dim[:i], Factor(size, own + axes), *dim[i + 1 :]))
        for i, (size, own) in enumerate(dim)
    ]


def subdivide(dim: Dim, sizes: tuple[int, ...], position: int, axes: Axes) -> Dim | None:
    """Returns `dim` with `axes` nested in `sizes[position]`, seeing it as a product of `sizes`.

    It returns None if the dim cannot be seen so.
    """
    parts = cut(dim, sizes)
    if parts is None:
        return None
    finer = subdivisions(parts[position], axes)[0]
    return join((*parts[:position], finer, *parts[position + 1 :]))


def _come_last(some: frozenset[Axis], axes: Axes) -> bool:
    return list(axes) == sorted(axes, key=some.__contains__)


def _is_even(factor: Factor) -> bool:
    """Returns whether every rank holds equally much of a factor."""
    return divides(math.prod(axis.size for axis in factor.axes), factor.size)


@shape_cache
def _lengths(factor: Factor) -> tuple[int, ...]:
    """Returns the length of each rank's span, in order. The first is the largest."""
    lengths = [factor.size]
    for axis in factor.axes:
        lengths = [
            chunk(length, axis.size, index) for length in lengths for index in range(axis.size)
        ]
    return tuple(lengths)


def _cuts_alike(split: Factor, tail: int, size: int) -> bool:
    """Returns whether `(size:axes, rest)` cuts at the same places as `(split, tail)`."""
    rest = split.size * tail // size
    candidate = [length * rest for length in _lengths(Factor(size, split.axes))]
    return candidate == [length * tail for length in _lengths(split)]


def _grown(split: Factor, tail: int) -> list[Factor]:
    """Returns `(split, tail)` with as much of the whole `tail` as possible moved into `split`."""
    total = split.size * tail
    if _is_even(split):
        return [Factor(total, split.axes)]
    candidates = divisors(gcd(*_lengths(split)) * tail)
    rest = next(rest for rest in candidates if _cuts_alike(split, tail, total // rest))
    grown = Factor(total // rest, split.axes)
    return [grown, Factor(rest)] if rest != 1 else [grown]


def _append(dim: list[Factor], factor: Factor) -> None:
    """Adds a minor factor to a canonical dim, and keeps the dim canonical."""
    if not factor.axes:
        tail = factor.size
        if dim and not dim[-1].axes:
            tail *= dim.pop().size
        dim += _grown(dim.pop(), tail) if dim else [Factor(tail)]
    elif dim and _nests_in(dim[-1], factor):
        outer = dim.pop()
        _append(dim, Factor(outer.size * factor.size, outer.axes + factor.axes))
    else:
        dim.append(factor)


def _nests_in(outer: Factor, inner: Factor) -> bool:
    """Returns whether two split factors can be one, with the inner axes nested in the outer.

    That needs each rank to hold one index of `outer` at most.
    """
    if not outer.axes or _lengths(outer)[0] != 1:
        return False
    return _cuts_alike(outer, inner.size, outer.size * inner.size)


def _spellings(size: int, axes: Axes) -> Sequence[Dim]:
    """Returns each dim of `size` in which `axes` cut the major factor, the finest cut first."""
    if not axes:
        return [whole(size)]
    majors = reversed(divisors(size))
    return [canonical((Factor(major, axes), Factor(size // major))) for major in majors]


def _cuts(dim: Dim, size: int) -> Iterator[tuple[Dim, Dim]]:
    """Yields guesses at `dim` as a major part of `size` and a minor part, which `cut` checks.

    The boundary falls in one block: a factor, with the whole factor after it if it is split. The
    block's axes may go to either side of the boundary.
    """
    for i, factor in enumerate(dim):
        has_whole_tail = factor.axes and i + 1 < len(dim) and not dim[i + 1].axes
        end = i + 2 if has_whole_tail else i + 1
        before = dim[:i]
        block = size_of(dim[i:end])
        after = dim[end:]
        if not divides(size_of(before), size):
            continue
        inside = size // size_of(before)
        if not divides(inside, block):
            continue
        for count in range(len(factor.axes), -1, -1):
            majors = _spellings(inside, factor.axes[:count])
            minors = _spellings(block // inside, factor.axes[count:])
            for major, minor in itertools.product(majors, minors):
                yield join((before, major)), join((minor, after))
