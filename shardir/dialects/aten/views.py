"""Ops that rearrange dims."""

import math
from collections import deque
from collections.abc import Iterable

from shardir.dialects.aten.labels import broadcast_to, dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature, wrap_dim
from shardir.dialects.sizes import Size, divides, estimate, gcd


@define("view", shape_arg="size", view=True)
def view(op: Signature) -> Rule:
    """Any reshape: both shapes are products of common factors, and only what cannot be matched stays whole."""
    (source,), (target,) = op.inputs, op.outputs
    if math.prod(estimate(source)) != math.prod(estimate(target)):
        unequal = [(a, b) for a, b in zip(source, target, strict=False) if a != b and len(source) == len(target)]
        raise op.mismatch(*(unequal[0] if unequal else (math.prod(source), math.prod(target))))
    if 0 in source or 0 in target:
        return op.replicated()
    factors = _CommonFactors(source, target)
    return op.rule(([factors.labels(0)], [factors.labels(1)]), sizes=dict(enumerate(factors.sizes)), linear="all")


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
    return op.rule(([broadcast_to(op.inputs[0], dims)], [dims]), linear="all", broadcast=True, fresh=True)


class _CommonFactors:
    """Cuts two shapes of one size into the same factors: `[12, 8]` and `[16, 6]` share a major 4 and a minor 2."""

    def __init__(self, *shapes: Shape) -> None:
        self.sizes: list[int] = []
        self.left = [list(shape) for shape in shapes]
        self.major: list[list[list[int]]] = [[[] for _ in shape] for shape in shapes]
        self.minor: list[list[list[int]]] = [[[] for _ in shape] for shape in shapes]
        source, target = (deque(range(len(shape))) for shape in shapes)
        while source and target:
            if self.left[0][source[0]] == 1 or self.left[1][target[0]] == 1:
                self._match_ones(source, target)
            else:
                self._match_group(*self._next_group(source, target))
        self._keep_apart(source, target)

    def labels(self, side: int) -> list[Label]:
        return [(*major, *reversed(minor)) for major, minor in zip(self.major[side], self.minor[side], strict=True)]

    def _match_ones(self, source: deque[int], target: deque[int]) -> None:
        ones = {side: dims.popleft() for side, dims in enumerate((source, target)) if self.left[side][dims[0]] == 1}
        if len(ones) == 2:
            self._take(1, ones, self.major)

    def _next_group(self, source: deque[int], target: deque[int]) -> tuple[list[int], list[int]]:
        """The shortest runs of dims that hold the same number of elements."""
        group: tuple[list[int], list[int]] = ([], [])
        counts = [1, 1]
        while (source or target) and (not group[0] or counts[0] != counts[1]):
            side = int(not source or (bool(target) and _is_smaller(counts[1], counts[0])))
            group[side].append((source, target)[side].popleft())
            counts[side] *= self.left[side][group[side][-1]]
        return group

    def _match_group(self, *group: list[int]) -> None:
        for end, found in ((0, self.major), (-1, self.minor)):
            while all(rest := [[dim for dim in dims if self.left[side][dim] != 1] for side, dims in enumerate(group)]):
                source, target = rest[0][end], rest[1][end]
                if (common := gcd(self.left[0][source], self.left[1][target])) == 1:
                    break
                self._take(common, {0: source, 1: target}, found)
        self._keep_apart(*group)

    def _keep_apart(self, *group: Iterable[int]) -> None:
        for side, dims in enumerate(group):
            for dim in dims:
                if self.left[side][dim] != 1:
                    self._take(self.left[side][dim], {side: dim}, self.major)

    def _take(self, size: int, dims: dict[int, int], found: list[list[list[int]]]) -> None:
        for side, dim in dims.items():
            found[side][dim].append(len(self.sizes))
            self.left[side][dim] //= size
        self.sizes.append(size)


def _is_smaller(a: Size, b: Size) -> bool:
    return a != b and (divides(a, b) or (not divides(b, a) and estimate(a) < estimate(b)))
