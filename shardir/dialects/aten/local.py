"""What a local lowering sees: one rank's view of an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Attribute, SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp, Values, amend
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.rule import Label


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
    """Of this rank's results."""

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
        assert self.assignment.rule.names[label] in self.assignment.rule.located, "the rule must list it as located"
        return algebra.runs(self.dim(label), self.coords)

    def positions(self, label: Label) -> SSAValue:
        """The global index of each position of a factor that this rank holds."""
        b, (first, *others) = self.builder, self.runs(label)
        if not others:
            return b.aten("arange", shape=(len(first),), dtype="i64", start=first.start, end=first.stop)
        index = b.aten("full", shape=(1, 1), dtype="i64", fill_value=0)
        count = 1
        for factor in self.dim(label):
            span = factor.span(self.coords)
            digits = b.aten("arange", shape=(len(span),), dtype="i64", start=span.start, end=span.stop)
            index = b.aten("add", digits, index, alpha=factor.size)
            count *= len(span)
            index = b.aten("view", index, shape=(count, 1))
        return b.aten("view", index, shape=(count,))

    def position_of(self, label: Label, index: int) -> int | None:
        """Where this rank keeps a global index of a factor, if it holds it."""
        runs = self.runs(label)
        return next((i * len(run) + index - run.start for i, run in enumerate(runs) if index in run), None)

    def locate(self, label: Label, indices: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Global indices into a factor as local ones, and whether each is another rank's.

        Another rank's index becomes some valid one, so the caller must mask what that reads. An index that is
        out of range stays so on the rank that holds that end of the factor, where the kernel rejects it.
        """
        b, runs, size = self.builder, self.runs(label), algebra.size_of(self.dim(label))
        if len(runs) == 1:
            lowest, highest = (0 if runs[0].start else None), (len(runs[0]) - 1 if runs[0].stop < size else None)
            shifted = b.aten("sub", indices, other=runs[0].start) if runs[0].start else indices
            whole = lowest is None and highest is None
            found = shifted if whole else b.aten("clamp", shifted, min=lowest, max=highest)
            return found, b.aten("ne", shifted, found, dtype="i1")
        positions, shape = self.positions(label), tensor_of(indices).shape
        found = b.aten("call", positions, indices, shape=shape, dtype="i64", target="aten.searchsorted.Tensor")
        found = b.aten("clamp", found, max=self.size(label) - 1)
        held = b.aten("call", positions, found, shape=shape, target="aten.take.default")
        inside = b.aten("clamp", indices, min=0, max=size - 1)
        return b.aten("add", b.aten("sub", indices, inside), found), b.aten("ne", held, inside, dtype="i1")


def local(*names: str) -> Callable[[Callable[[Shard], Values | None]], None]:
    """Gives ops a local lowering, which emits one rank's part when that takes other arguments or more ops.

    The function returns the results, or None if this rank can simply run the op on its shards.
    """
    return lambda function: amend(names, local=function)
