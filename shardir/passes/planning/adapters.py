"""Low-rank adapters, found from how weights share dims, whatever library made them.

An adapter is two weights that lead from one dim to another through a narrow one, beside a base
weight that joins those dims directly: `y = x W + x A B`. A split belongs to `W`, and `A` or `B`
follows it.
"""

import math
from collections import defaultdict
from itertools import permutations
from os.path import commonprefix

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import states_of
from shardir.passes.planning.styles import FeatureDims
from shardir.passes.sharding.classes import FactorClass, FactorClasses

_Leaves = tuple[FactorClass, ...]
"""A weight's dim. Two weights share a dim if it has the same leaves in both."""


class Adapters:
    """The adapters of a program."""

    def __init__(self, module: ModuleOp, classes: FactorClasses) -> None:
        self._states = states_of(module)
        self._feature_dims = FeatureDims(module)
        self._matrices = {
            name: [tuple(dim.leaves()) for dim in dims[:2]]
            for name, dims in classes.states.items()
            if self._states[name].role == "parameter" and len(dims) > 1
        }
        holders = defaultdict[_Leaves, list[str]](list)
        for name, dims in self._matrices.items():
            for dim in dims:
                holders[dim].append(name)
        found = {dim: names for dim, names in holders.items() if self._is_adapter(dim, names)}
        self.ranks = {leaf for dim in found for leaf in dim}
        """The factors of each adapter's narrow dim."""
        self.weights = {name for names in found.values() for name in names}
        """The names of each adapter's two weights."""

    def _is_adapter(self, inner: _Leaves, names: list[str]) -> bool:
        """Returns whether the weights that share the dim `inner` are an adapter of that rank."""
        if len(names) != 2 or names[0] == names[1]:
            return False
        ends = [dim for name in names for dim in self._matrices[name] if dim != inner]
        return self._is_rank(inner, ends, names) and self._has_base_weight(names, ends)

    def _is_rank(self, inner: _Leaves, ends: list[_Leaves], names: list[str]) -> bool:
        """Tells the rank from the other corners of the triangle that the three weights form."""
        is_narrower = [_size(inner) < _size(end) for end in ends]
        if all(is_narrower) or not any(is_narrower):
            return all(is_narrower)
        # The sizes do not show it, but the data flow does: one weight of the two produces it.
        return len([name for name in names if self._produces(name, inner)]) == 1

    def _produces(self, name: str, dim: _Leaves) -> bool:
        owner = name.rpartition(".")[0]
        output = self._feature_dims.dim(self._states[name], owner, "output")
        return output == self._matrices[name].index(dim)

    def _has_base_weight(self, names: list[str], ends: list[_Leaves]) -> bool:
        """Returns whether a weight joins `ends` in the module of the pair, or in its parent."""
        module_of_pair = commonprefix([name.split(".") for name in names])  # noqa: RUF071, on lists
        nearby = "".join(f"{part}." for part in module_of_pair[:-1])
        return any(
            name.startswith(nearby) and _joins(dims, ends) for name, dims in self._matrices.items()
        )


def _joins(dims: list[_Leaves], ends: list[_Leaves]) -> bool:
    """Returns whether a weight has both dims. A packed one lacks the values within each word."""
    return len(ends) == 2 and any(
        rows == first and (columns == second or (columns and columns == second[:-1]))
        for rows, columns in permutations(dims)
        for first, second in permutations(ends)
    )


def _size(dim: _Leaves) -> int:
    return math.prod(leaf.size for leaf in dim)
