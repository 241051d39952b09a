"""Local lowerings, which say what one rank runs for an op.

Most ops just run on their shards. An op that needs other arguments there, or more ops, has a
function marked `@local`. `localize` calls it with a `Shard`, which is the rank's view of the op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Attribute, SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp, Values, amend
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim, Span
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.rule import Label
from shardir.dialects.sizes import GuardedSizes


@dataclass(frozen=True)
class Shard:
    """One rank's view of an op that has at least one split factor.

    Factors are named by the labels of the op's rule. The rank's part of a split factor is never
    empty here.
    """

    op: AtenOp
    assignment: Assignment
    coords: Coords
    builder: AtenBuilder
    operands: Sequence[SSAValue]
    """This rank's dense shards."""
    types: Sequence[Attribute]
    """The types of this rank's results."""
    assume: GuardedSizes
    """Decides what the lowering must know of symbolic sizes."""

    def run(self, *operands: SSAValue, **changed: Any) -> Sequence[SSAValue]:
        """Emits the op itself, on the shards or on `operands`, with some arguments `changed`."""
        name = self.op.name.removeprefix("aten.")
        args = self.op.args | changed
        return self.builder.op(name, operands or self.operands, self.types, **args)

    def dim(self, label: Label) -> Dim:
        """Returns the split of a factor."""
        return self.assignment.splits[self.assignment.rule.names[label]]

    def is_split(self, label: Label) -> bool:
        return label in self.assignment.rule.names and bool(algebra.axes_of(self.dim(label)))

    def size(self, label: Label) -> int:
        """Returns how much of a factor this rank holds."""
        return algebra.local_size(self.dim(label), self.coords)

    def global_size(self, label: Label) -> int:
        """Returns the size of a factor over all ranks."""
        rule = self.assignment.rule
        return rule.sizes[rule.names[label]]

    def runs(self, label: Label) -> list[range]:
        """Returns the global indices that this rank holds of a factor of a fixed size."""
        return algebra.runs(self._located(label), self.coords)

    def single_run(self, label: Label) -> Span | None:
        """Returns the global indices that this rank holds of a factor, if they are consecutive."""
        return algebra.single_run(self._located(label), self.coords)

    def positions(self, label: Label) -> SSAValue:
        """Emits a vector with the global index of each position of a factor that this rank
        holds."""
        b = self.builder
        if run := self.single_run(label):
            return b.aten("arange", shape=(run.size,), dtype="i64", start=run.start, end=run.stop)
        # A global index is a number in mixed radix, with one digit for each factor of the split.
        index = b.aten("full", shape=(1, 1), dtype="i64", fill_value=0)
        count = 1
        for factor in self.dim(label):
            span = factor.held(self.coords)
            digits = b.aten(
                "arange", shape=(span.size,), dtype="i64", start=span.start, end=span.stop
            )
            index = b.aten("add", digits, index, alpha=factor.size)
            count *= span.size
            index = b.aten("view", index, shape=(count, 1))
        return b.aten("view", index, shape=(count,))

    def position_of(self, label: Label, index: int) -> int | None:
        """Returns where this rank keeps a global index of a factor, or None if it does not."""
        dim = self._located(label)
        position = 0
        for place, factor in enumerate(dim):
            digit, index = divmod(index, algebra.size_of(dim[place + 1 :]))
            span = factor.held(self.coords)
            if not self.assume.at_most(span.start, digit) or self.assume.at_most(span.stop, digit):
                return None
            position = position * span.size + digit - span.start
        return position

    def locate(self, label: Label, indices: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Emits global indices into a factor as local ones, and a mask of those of other ranks.

        Another rank's index becomes some valid one, so the caller must mask what that reads. An
        index that is out of range stays so on the rank that holds that end of the factor, where
        the kernel rejects it.
        """
        size = algebra.size_of(self.dim(label))
        if run := self.single_run(label):
            return self._locate_in_run(run, size, indices)
        b = self.builder
        positions = self.positions(label)
        shape = tensor_of(indices).shape
        found = b.aten(
            "call", positions, indices, shape=shape, dtype="i64", target="aten.searchsorted.Tensor"
        )
        found = b.aten("clamp", found, max=self.size(label) - 1)
        held = b.aten("call", positions, found, shape=shape, target="aten.take.default")
        inside = b.aten("clamp", indices, min=0, max=size - 1)
        overshoot = b.aten("sub", indices, inside)
        found = b.aten("add", overshoot, found)
        return found, b.aten("ne", held, inside, dtype="i1")

    def _locate_in_run(self, run: Span, size: int, indices: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Does `locate` for a rank that holds one run of a factor of `size`."""
        b = self.builder
        lowest = None if run.start == 0 else 0
        highest = None if self.assume.at_most(size, run.stop) else run.size - 1
        shifted = indices if run.start == 0 else b.aten("sub", indices, other=run.start)
        holds_all = lowest is None and highest is None
        found = shifted if holds_all else b.aten("clamp", shifted, min=lowest, max=highest)
        return found, b.aten("ne", shifted, found, dtype="i1")

    def _located(self, label: Label) -> Dim:
        rule = self.assignment.rule
        assert rule.names[label] in rule.located, "the rule must list it as located"
        return self.dim(label)


def local(*names: str) -> Callable[[Callable[[Shard], Values | None]], None]:
    """Gives ops a local lowering, for where one rank's part takes other arguments or more ops.

    The function returns the results, or None if this rank can simply run the op on its shards.
    """
    return lambda function: amend(names, local=function)
