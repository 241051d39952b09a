"""Ops that rearrange dims."""

import math
from collections import deque
from collections.abc import Iterable

from shardir.dialects.aten.labels import broadcast_to, dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature, wrap_dim
from shardir.dialects.sizes import Size, divides, estimate, gcd

_SOURCE = 0
_TARGET = 1


@define("view", shape_arg="size", view=True)
def view(op: Signature) -> Rule:
    """Returns the rule of any reshape.

    Both shapes are seen as products of common factors, and only what cannot be matched stays whole.
    """
    (source,) = op.inputs
    (target,) = op.outputs
    if math.prod(estimate(source)) != math.prod(estimate(target)):
        raise op.mismatch(*_first_difference(source, target))
    if 0 in source or 0 in target:
        return op.replicated()
    factors = _CommonFactors(source, target)
    spec = [factors.labels(_SOURCE)], [factors.labels(_TARGET)]
    return op.rule(spec, sizes=dict(enumerate(factors.sizes)), linear="all")


@define("permute", view=True)
def permute(op: Signature) -> Rule:
    dims = dims_of(op.inputs[0])
    order = [wrap_dim(dim, len(dims)) for dim in op.args["dims"]]
    if sorted(order) != dims:
        raise op.mismatch()
    return op.rule(([dims], [order]), linear="all")


@define("expand", shape_arg="size", view=True)
def expand(op: Signature) -> Rule:
    dims = dims_of(op.outputs[0])
    spec = [broadcast_to(op.inputs[0], dims)], [dims]
    return op.rule(spec, linear="all", broadcast=True, fresh=True)


def _first_difference(source: Shape, target: Shape) -> tuple[Size, Size]:
    """Returns two sizes that must be equal for one shape to be a view of the other."""
    if len(source) == len(target):
        for before, after in zip(source, target, strict=True):
            if before != after:
                return before, after
    return math.prod(source), math.prod(target)


class _CommonFactors:
    """Cuts two shapes of one size into the same factors, as far as that is possible.

    `[12, 8]` and `[16, 6]` share a major 4 and a minor 2, so they are `[(4, 3), (4, 2)]` and
    `[(4, 4), (3, 2)]`. The lists here are indexed by side, `_SOURCE` or `_TARGET`, and then by dim.
    """

    def __init__(self, *shapes: Shape) -> None:
        self.sizes: list[int] = []
        """The size of each factor."""
        self.unmatched = [list(shape) for shape in shapes]
        """What is left of each dim, once the factors found so far are divided out."""
        self.major: list[list[list[int]]] = [[[] for _ in shape] for shape in shapes]
        """The factors found at the major end of each dim, from the outside in."""
        self.minor: list[list[list[int]]] = [[[] for _ in shape] for shape in shapes]
        """The same for the minor end."""
        source, target = (deque(range(len(shape))) for shape in shapes)
        while source and target:
            if self.unmatched[_SOURCE][source[0]] == 1 or self.unmatched[_TARGET][target[0]] == 1:
                self._match_ones(source, target)
            else:
                self._match_group(*self._next_group(source, target))
        self._keep_apart(source, target)

    def labels(self, side: int) -> list[Label]:
        """Returns each dim of one side as a product of factors."""
        ends = zip(self.major[side], self.minor[side], strict=True)
        return [(*major, *reversed(minor)) for major, minor in ends]

    def _match_ones(self, source: deque[int], target: deque[int]) -> None:
        """Takes a leading dim of size 1 off each side that has one. Two such share a factor."""
        ones = {}
        for side, dims in enumerate((source, target)):
            if self.unmatched[side][dims[0]] == 1:
                ones[side] = dims.popleft()
        if len(ones) == 2:
            self._take(1, ones, self.major)

    def _next_group(self, source: deque[int], target: deque[int]) -> tuple[list[int], list[int]]:
        """Takes off both sides the shortest runs of dims that hold equally many elements."""
        group: tuple[list[int], list[int]] = ([], [])
        counts = [1, 1]
        while (source or target) and (not group[_SOURCE] or counts[_SOURCE] != counts[_TARGET]):
            target_lags = not source or (target and _is_smaller(counts[_TARGET], counts[_SOURCE]))
            side = _TARGET if target_lags else _SOURCE
            dim = target.popleft() if target_lags else source.popleft()
            group[side].append(dim)
            counts[side] *= self.unmatched[side][dim]
        return group

    def _match_group(self, source: list[int], target: list[int]) -> None:
        """Finds the common factors of two runs of dims: from the major end, then the minor."""
        for end, found in ((0, self.major), (-1, self.minor)):
            while (ours := self._open(_SOURCE, source)) and (theirs := self._open(_TARGET, target)):
                dims = {_SOURCE: ours[end], _TARGET: theirs[end]}
                common = gcd(*(self.unmatched[side][dim] for side, dim in dims.items()))
                if common == 1:
                    break
                self._take(common, dims, found)
        self._keep_apart(source, target)

    def _keep_apart(self, source: Iterable[int], target: Iterable[int]) -> None:
        """Makes what is left of each of these dims a factor that only its own side has."""
        for side, dims in enumerate((source, target)):
            for dim in self._open(side, dims):
                self._take(self.unmatched[side][dim], {side: dim}, self.major)

    def _open(self, side: int, dims: Iterable[int]) -> list[int]:
        """Returns those of `dims` of which something is left to match."""
        return [dim for dim in dims if self.unmatched[side][dim] != 1]

    def _take(self, size: int, dims: dict[int, int], found: list[list[list[int]]]) -> None:
        """Divides a new factor out of one dim for each side in `dims`, and adds it to `found`."""
        for side, dim in dims.items():
            found[side][dim].append(len(self.sizes))
            self.unmatched[side][dim] //= size
        self.sizes.append(size)


def _is_smaller(a: Size, b: Size) -> bool:
    """Returns whether `a` is less than `b`: surely if one divides the other, else by estimate."""
    return a != b and (divides(a, b) or (not divides(b, a) and estimate(a) < estimate(b)))
