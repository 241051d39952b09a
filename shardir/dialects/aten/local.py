"""What a local lowering sees: one rank's view of an op."""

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
    """An op with at least one split factor, on one rank. No split factor is empty here."""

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
        """The op itself on the shards, or on other operands, with some arguments changed."""
        name = self.op.name.removeprefix("aten.")
        return self.builder.op(name, operands or self.operands, self.types, **(self.op.args | changed))

    def dim(self, label: Label) -> Dim:
        return self.assignment.splits[self.assignment.rule.names[label]]

    def is_split(self, label: Label) -> bool:
        return label in self.assignment.rule.names and bool(algebra.axes_of(self.dim(label)))

    def size(self, label: Label) -> int:
        """How much of a factor this rank holds."""
        return algebra.local_size(self.dim(label), self.coords)

    def runs(self, label: Label) -> list[range]:
        """The global indices that this rank holds of a factor of a fixed size."""
        return algebra.runs(self._located(label), self.coords)

    def single_run(self, label: Label) -> Span | None:
        """The global indices that this rank holds of a factor, if they are consecutive."""
        return algebra.single_run(self._located(label), self.coords)

    def positions(self, label: Label) -> SSAValue:
        """The global index of each position of a factor that this rank holds."""
        b = self.builder
        if run := self.single_run(label):
            return b.aten("arange", shape=(run.size,), dtype="i64", start=run.start, end=run.stop)
        index = b.aten("full", shape=(1, 1), dtype="i64", fill_value=0)
        count = 1
        for factor in self.dim(label):
            span = factor.held(self.coords)
            digits = b.aten("arange", shape=(span.size,), dtype="i64", start=span.start, end=span.stop)
            index = b.aten("add", digits, index, alpha=factor.size)
            count *= span.size
            index = b.aten("view", index, shape=(count, 1))
        return b.aten("view", index, shape=(count,))

    def position_of(self, label: Label, index: int) -> int | None:
        """Where this rank keeps a global index of a factor, if it holds it."""
        dim, position = self._located(label), 0
        for place, factor in enumerate(dim):
            digit, index = divmod(index, algebra.size_of(dim[place + 1 :]))
            span = factor.held(self.coords)
            if not self.assume.at_most(span.start, digit) or self.assume.at_most(span.stop, digit):
                return None
            position = position * span.size + digit - span.start
        return position

    def locate(self, label: Label, indices: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Global indices into a factor as local ones, and whether each is another rank's.

        Another rank's index becomes some valid one, so the caller must mask what that reads. An index that is
        out of range stays so on the rank that holds that end of the factor, where the kernel rejects it.
        """
        b, size = self.builder, algebra.size_of(self.dim(label))
        if run := self.single_run(label):
            lowest = None if run.start == 0 else 0
            highest = None if self.assume.at_most(size, run.stop) else run.size - 1
            shifted = indices if run.start == 0 else b.aten("sub", indices, other=run.start)
            whole = lowest is None and highest is None
            found = shifted if whole else b.aten("clamp", shifted, min=lowest, max=highest)
            return found, b.aten("ne", shifted, found, dtype="i1")
        positions, shape = self.positions(label), tensor_of(indices).shape
        found = b.aten("call", positions, indices, shape=shape, dtype="i64", target="aten.searchsorted.Tensor")
        found = b.aten("clamp", found, max=self.size(label) - 1)
        held = b.aten("call", positions, found, shape=shape, target="aten.take.default")
        inside = b.aten("clamp", indices, min=0, max=size - 1)
        return b.aten("add", b.aten("sub", indices, inside), found), b.aten("ne", held, inside, dtype="i1")

    def _located(self, label: Label) -> Dim:
        assert self.assignment.rule.names[label] in self.assignment.rule.located, "the rule must list it as located"
        return self.dim(label)


def local(*names: str) -> Callable[[Callable[[Shard], Values | None]], None]:
    """Gives ops a local lowering, which emits one rank's part when that takes other arguments or more ops.

    The function returns the results, or None if this rank can simply run the op on its shards.
    """
    return lambda function: amend(names, local=function)
