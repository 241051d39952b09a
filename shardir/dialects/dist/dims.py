"""The algebra of one dimension: which of its indices each rank holds.

A dim is a product of factors, major first. Each factor is cut by its axes as `torch.chunk` cuts,
one axis within another. Every function here returns dims in canonical form, so that two dims
compare equal when they give each rank the same indices.
With symbolic sizes, dims that compare equal do so at every size.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardir.caches import shape_cache
from shardir.dialects.dist.mesh import Axis, Coords
from shardir.dialects.sizes import Size, chunk, chunk_start, divides, gcd
from shardir.dialects.sizes import divisors as divisors

Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Span:
    """Consecutive indices, as in a `range`, but with bounds that may be symbolic."""

    start: Size
    size: Size

    @property
    def stop(self) -> Size:
        return self.start + self.size


class Factor(NamedTuple):
    size: Size
    axes: Axes = ()

    def held(self, coords: Coords) -> Span:
        """The indices of this factor that the rank at `coords` holds."""
        start, size = 0, self.size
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
        """As `held`, for a factor of a fixed size."""
        held = self.held(coords)
        return range(held.start, held.stop)


Dim = tuple[Factor, ...]


def whole(size: int) -> Dim:
    return (Factor(size),)


def size_of(dim: Dim) -> int:
    return math.prod(factor.size for factor in dim)


def axes_of(dim: Dim) -> Axes:
    return tuple(axis for factor in dim for axis in factor.axes)


def local_size(dim: Dim, coords: Coords) -> int:
    return math.prod(factor.local_size(coords) for factor in dim)


def single_run(dim: Dim, coords: Coords) -> Span | None:
    """The indices held at `coords`, if they are consecutive."""
    split = max((i for i, factor in enumerate(dim) if factor.axes), default=0)
    if any(factor.local_size(coords) != 1 for factor in dim[:split]):
        return None
    start = 0
    for factor in dim:
        start = start * factor.size + factor.held(coords).start
    return Span(start, local_size(dim, coords))


def runs(dim: Dim, coords: Coords) -> list[range]:
    """The indices held at `coords`, as ascending runs. A shard stores them back to back. It needs fixed sizes."""
    if not local_size(dim, coords):
        return []
    stride = 1 if dim[-1].axes or len(dim) == 1 else dim[-1].size
    *outer, inner = list(dim if stride == 1 else dim[:-1])
    starts = [0]
    for factor in outer:
        starts = [start * factor.size + index for start in starts for index in factor.span(coords)]
    span = inner.span(coords)
    return [range((s * inner.size + span.start) * stride, (s * inner.size + span.stop) * stride) for s in starts]


def format_dim(dim: Dim) -> str:
    if len(dim) == 1:
        return format_axes(dim[0].axes) or "_"
    return "(" + ", ".join(f"{f.size}:{format_axes(f.axes)}" if f.axes else str(f.size) for f in dim) + ")"


def format_axes(axes: Iterable[Axis]) -> str:
    return "*".join(axis.name for axis in axes)


@shape_cache
def canonical(dim: Dim) -> Dim:
    """Drops trivial axes and factors, and merges or grows factors wherever no rank's indices change."""
    if size_of(dim) == 0:
        return whole(0)
    merged: list[Factor] = []
    for size, axes in dim:
        factor = Factor(size, tuple(axis for axis in axes if axis.size > 1))
        if factor != Factor(1):
            _append(merged, factor)
    return tuple(merged) or whole(1)


def join(dims: Iterable[Dim]) -> Dim:
    """The dim that flattening `dims` into one gives."""
    return canonical(tuple(itertools.chain.from_iterable(dims)))


@shape_cache
def cut(dim: Dim, sizes: tuple[int, ...]) -> tuple[Dim, ...] | None:
    """The inverse of `join`: `dim` unflattened to `sizes`, or None if some rank's indices are no box there."""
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
    """`dim` with `axes` gathered. An axis that was nested in one of them keeps its indices where it can."""
    factors: list[Factor] = []
    for size, own in dim:
        even = _is_even(Factor(size, own))
        for axis in own if even else ():
            factors.append(Factor(axis.size, () if axis in axes else (axis,)))
            size //= axis.size
        factors.append(Factor(size, () if even else tuple(axis for axis in own if axis not in axes)))
    return canonical(tuple(factors))


@shape_cache
def contains(outer: Dim, inner: Dim) -> bool:
    """Whether every rank's part of `inner` lies in its part of `outer`, so that a local slice gives it."""
    extra = frozenset(axes_of(inner)) - frozenset(axes_of(outer))
    nested = all(list(f.axes) == sorted(f.axes, key=extra.__contains__) or _is_even(f) for f in inner)
    return not axes_of(outer) or (nested and without(inner, extra) == outer)


def subdivisions(dim: Dim, axes: Axes) -> list[Dim]:
    """Each way to cut every rank's part of `dim` further: `axes` nest in one factor, major first."""
    return [canonical((*dim[:i], Factor(size, own + axes), *dim[i + 1 :])) for i, (size, own) in enumerate(dim)]


def subdivide(dim: Dim, sizes: tuple[int, ...], position: int, axes: Axes) -> Dim | None:
    """`dim`, seen as a product of `sizes`, with `axes` nested in one of them. None if it cannot be seen so."""
    if (parts := cut(dim, sizes)) is None:
        return None
    return join((*parts[:position], subdivisions(parts[position], axes)[0], *parts[position + 1 :]))


def _is_even(factor: Factor) -> bool:
    return divides(math.prod(axis.size for axis in factor.axes), factor.size)


@shape_cache
def _lengths(factor: Factor) -> tuple[int, ...]:
    """The length of each rank's span, in order. The first is the largest."""
    lengths = [factor.size]
    for axis in factor.axes:
        lengths = [chunk(length, axis.size, index) for length in lengths for index in range(axis.size)]
    return tuple(lengths)


def _cuts_alike(split: Factor, tail: int, size: int) -> bool:
    """Whether `(size:axes, rest)` cuts at the same places as `(split, tail)`."""
    rest = split.size * tail // size
    return [n * rest for n in _lengths(Factor(size, split.axes))] == [n * tail for n in _lengths(split)]


def _grown(split: Factor, tail: int) -> list[Factor]:
    """The dim `(split, tail)` with as much of `tail` as possible moved into the split factor."""
    total = split.size * tail
    if _is_even(split):
        return [Factor(total, split.axes)]
    rest = next(d for d in divisors(gcd(*_lengths(split)) * tail) if _cuts_alike(split, tail, total // d))
    return [Factor(total // rest, split.axes), *([Factor(rest)] if rest != 1 else [])]


def _append(dim: list[Factor], factor: Factor) -> None:
    if not factor.axes:
        tail = factor.size * (dim.pop().size if dim and not dim[-1].axes else 1)
        dim += _grown(dim.pop(), tail) if dim else [Factor(tail)]
    elif (
        dim
        and dim[-1].axes
        and _lengths(dim[-1])[0] == 1
        and _cuts_alike(dim[-1], factor.size, dim[-1].size * factor.size)
    ):
        outer = dim.pop()  # each rank holds one index of it at most, so the inner axes nest in it
        _append(dim, Factor(outer.size * factor.size, outer.axes + factor.axes))
    else:
        dim.append(factor)


def _spellings(size: int, axes: Axes) -> Sequence[Dim]:
    if not axes:
        return [whole(size)]
    return [canonical((Factor(d, axes), Factor(size // d))) for d in reversed(divisors(size))]


def _cuts(dim: Dim, size: int) -> Iterator[tuple[Dim, Dim]]:
    """Candidates for `dim` as a major part of `size` and a minor part."""
    for i, factor in enumerate(dim):
        end = i + 2 if factor.axes and dim[i + 1 : i + 2] and not dim[i + 1].axes else i + 1
        before, block, after = dim[:i], size_of(dim[i:end]), dim[end:]
        if not divides(size_of(before), size) or not divides(inside := size // size_of(before), block):
            continue
        for count in range(len(factor.axes), -1, -1):
            majors, minors = _spellings(inside, factor.axes[:count]), _spellings(block // inside, factor.axes[count:])
            for major, minor in itertools.product(majors, minors):
                yield join((before, major)), join((minor, after))
