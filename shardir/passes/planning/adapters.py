"""Low-rank adapters, found from how weights share dims, whatever library made them.

An adapter is two weights that lead from one dim to another through a narrow one, beside a base weight that joins
those dims directly: `y = x W + x A B`. A split belongs to `W`, and `A` or `B` follows it.
"""

import math
from collections import Counter, defaultdict

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import states_of
from shardir.passes.planning.styles import Features
from shardir.passes.sharding.classes import FactorClass, FactorClasses

Dim = tuple[FactorClass, ...]


class Adapters:
    """`ranks` has the factors of each adapter's narrow dim, and `weights` the names of its two weights."""

    def __init__(self, module: ModuleOp, classes: FactorClasses) -> None:
        self._states, self._features = states_of(module), Features(module)
        self._matrices = {
            name: [tuple(dim.leaves()) for dim in dims[:2]]
            for name, dims in classes.states.items()
            if self._states[name].role == "parameter" and len(dims) > 1
        }
        holders = defaultdict[Dim, list[str]](list)
        for name, dims in self._matrices.items():
            for dim in dims:
                holders[dim].append(name)
        found = {dim: names for dim, names in holders.items() if self._is_adapter(dim, names)}
        self.ranks = {leaf for dim in found for leaf in dim}
        self.weights = {name for names in found.values() for name in names}

    def _is_adapter(self, inner: Dim, names: list[str]) -> bool:
        if len(names) != 2 or names[0] == names[1]:
            return False
        ends = [dim for name in names for dim in self._matrices[name] if dim != inner]
        narrower = [_size(inner) < _size(end) for end in ends]
        # The three weights form a triangle. Where the sizes do not show which dim is the rank, the data flow does.
        is_rank = all(narrower) or (any(narrower) and sum(self._produces(name, inner) for name in names) == 1)
        return is_rank and self._has_base_weight(names, Counter(ends))

    def _produces(self, name: str, dim: Dim) -> bool:
        output = self._features.dim(self._states[name], name.rpartition(".")[0], "output")
        return output == self._matrices[name].index(dim)

    def _has_base_weight(self, names: list[str], ends: Counter[Dim]) -> bool:
        """It must be nearby: in the module that holds the pair, or in that module's parent."""
        first, second = (name.split(".") for name in names)
        common = [part for depth, part in enumerate(first) if first[: depth + 1] == second[: depth + 1]]
        nearby = "".join(f"{part}." for part in common[:-1])
        return any(name.startswith(nearby) and Counter(dims) == ends for name, dims in self._matrices.items())


def _size(dim: Dim) -> int:
    return math.prod(leaf.size for leaf in dim)
