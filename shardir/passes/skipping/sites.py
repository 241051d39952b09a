"""Gives each op the space of rows that it runs on, and says which of its operands are sums.

A slot of a packed tensor stands for any number of rows: several if they are equal, and none if it
is a filler. An activation holds the value of those rows. A gradient holds their *sum*, and so zero
in a filler. That is right as long as only linear ops read it, with activations as their other
operands, up to the one that sums over all rows.

Take `dx = g @ w` and then `dw = x.T @ dx`. The sites are chosen backwards. `dw` sums over the rows,
so it takes `dx` as sums, and may share rows if `x` is equal in them. `dx` is read only in that way
and is linear in `g`, so it takes `g` as sums in turn. Where the chain ends, a move makes the sums.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue, Use

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Size
from shardir.passes.skipping.equal_rows import EqualRows
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.needs import Needs
from shardir.passes.skipping.op_axes import Grain, OpAxes, linear_sets, sums_rows
from shardir.passes.skipping.regions import WHOLE
from shardir.passes.skipping.row_sets import RowSet
from shardir.passes.skipping.supports import Supports


@dataclass(frozen=True)
class Space:
    """Some rows of the batch, packed end to end."""

    rows: RowSet
    length: Size | None
    """That of the examples, or None if each slot holds a whole example."""
    is_shared: bool = False
    """Whether equal rows have one slot."""

    @property
    def unshared(self) -> "Space":
        return replace(self, is_shared=False)


class Site(NamedTuple):
    """Where and how an op runs."""

    axes: OpAxes
    space: Space
    keys: Space
    """For an attention, the space of its keys. For any other op, `space` again."""
    sums: frozenset[int]
    """The operands that it takes as sums. If there are any, its results are sums too."""
    takes_shared_sums: bool
    """Whether those may be sums over equal rows.

    An op on whole examples then finds such a sum in one of the rows, and zeros in the others.
    """


class Sites:
    """The sites of the ops that can be packed."""

    def __init__(self, facts: StepFacts) -> None:
        self._facts = facts
        self._supports = Supports(facts)
        self.needs = Needs(facts, self._supports)
        self.equal = EqualRows(facts, self.needs)
        self._order: dict[Operation | Block, int] = {
            op: index for index, op in enumerate(facts.ops)
        }
        can_pack = (each.can_pack for each in facts.attentions.values())
        self._prefers_rows = bool(self.equal.inputs) or any(can_pack)
        self.of_ops: dict[Operation, Site] = {}
        """The last op comes first. A fill has no site: it is made anew wherever it is read."""
        for op, axes in reversed(facts.axes.items()):
            if op.name != "aten.full" and (site := self._site(op, axes)):
                self.of_ops[op] = site

    def _site(self, op: AtenOp, axes: OpAxes) -> Site | None:
        axes, space, keys = self._spaces(op, axes)
        if space.length is None and self._facts.host.examples == 1:
            return None
        users = [use for value in self._with_rows(op, axes) for use in value.uses]
        may_share = self._may_share(op, space)
        # In the forward pass, fillers are cheapest to zero at the end, where a row is one number.
        gives_sums = phase_of(op) != Phase.FORWARD and all(map(self._takes_sum, users))
        needs_sums = sums_rows(op, axes) or self._sums_into_keys(op)
        sums = self._best_sums(op, axes) if gives_sums or needs_sums else frozenset()
        takes_shared = (
            bool(sums)
            and (may_share or self._treats_equal_rows_alike(op, axes, space, sums))
            and self._can_add_equal_rows(op, sums)
            and all(map(self._takes_shared_sum, users))
        )
        if may_share and (takes_shared if sums else op.results[0] in self.equal):
            space = replace(space, is_shared=True)
            keys = replace(keys, is_shared=True)
        return Site(axes, space, keys, sums, takes_shared)

    def _spaces(self, op: AtenOp, axes: OpAxes) -> tuple[OpAxes, Space, Space]:
        """Returns the op's axes at the grain that it will run at, and its two spaces."""
        region = self.needs.of_ops[op]
        attention = self._facts.attentions.get(op)
        if attention and attention.can_pack and len(op.results) <= 3:
            queries, keys = self.needs.of_attentions[op]
            return (
                axes,
                Space(queries, attention.queries.length),
                Space(keys, attention.keys.length),
            )
        # Without attention, a set of whole examples gains nothing from being cut into rows.
        if axes.grain is Grain.ROW and (self._prefers_rows or self._needs_rows(op, axes)):
            space = Space(region.along(0), axes.positions[0].mark.length)
            return axes, space, space
        space = Space(region.examples, None)
        return replace(axes, grain=Grain.EXAMPLE), space, space

    def _needs_rows(self, op: AtenOp, axes: OpAxes) -> bool:
        """Returns whether an op that works by row cannot just as well take whole examples."""
        rows = self.needs.of_ops[op].along(0)
        by_example = replace(axes, grain=Grain.EXAMPLE)
        is_stuck = sums_rows(op, by_example) and not linear_sets(op, by_example)
        return rows.is_by_position or is_stuck

    def _sums_into_keys(self, op: AtenOp) -> bool:
        """Returns whether an op is the backward of a cross attention, whose fillers see real keys."""
        attention = self._facts.attentions.get(op)
        is_backward = op.name == "aten.attention_backward"
        return is_backward and attention is not None and not attention.pattern.is_self

    def _with_rows(self, op: AtenOp, axes: OpAxes) -> list[SSAValue]:
        results = enumerate(op.results, len(op.operands))
        return [result for index, result in results if axes.has_rows(index)]

    def _may_share(self, op: AtenOp, space: Space) -> bool:
        """Returns whether an op is in the layers.

        The head is not: its rows differ by label, and to move logits costs more than it saves.
        """
        in_layers = space.rows.has_keys or not space.rows.is_by_position
        has_length = space.length is not None and space.length == self.equal.length
        return has_length and in_layers and not op.is_random

    def _takes_sum(self, use: Use) -> bool:
        return use.operation in self.of_ops and use.index in self.of_ops[use.operation].sums

    def _takes_shared_sum(self, use: Use) -> bool:
        return self._takes_sum(use) and self.of_ops[use.operation].takes_shared_sums

    def _can_add_equal_rows(self, op: AtenOp, sums: frozenset[int]) -> bool:
        """Returns whether an op on the sum of equal rows gives the sum of its results on each."""
        others = [index for index in range(len(op.operands)) if index not in sums]
        return _are_floats(op, sums) and self.equal.are_equal(op, others)

    def _treats_equal_rows_alike(
        self, op: AtenOp, axes: OpAxes, space: Space, sums: frozenset[int]
    ) -> bool:
        """Returns whether an op on whole examples does the same to a row in any that shares it."""
        lengths = {along.mark.length for along in axes.positions}
        if space.length is not None or op.is_random or lengths != {self.equal.length}:
            return False
        if len(axes.positions) == 1:  # such as the sum for the gradient of a table of positions
            return axes.positions[0].line.is_independent
        # A query meets only earlier keys, which are shared with it. A key meets later queries.
        link = self.needs.of_ops[op].link
        are_by_query = link is None or all(axes.positions[link.queries][index] for index in sums)
        return are_by_query and self.equal.pattern_in(op) is not None

    def _best_sums(self, op: AtenOp, axes: OpAxes) -> frozenset[int]:
        """Returns the operands that are likeliest to be gradients. Any choice would be right."""

        def likelihood(sums: frozenset[int]) -> tuple[bool, bool, bool, int]:
            operands = [op.operands[index] for index in sums]
            return (
                _are_floats(op, sums),
                not any(operand in self.equal for operand in operands),
                all(self._supports.of(operand) is not WHOLE for operand in operands),
                max(self._order.get(operand.owner, -1) for operand in operands),
            )

        return max(linear_sets(op, axes), key=likelihood, default=frozenset())


def _are_floats(op: AtenOp, operands: frozenset[int]) -> bool:
    return all(is_float(tensor_of(op.operands[index]).dtype) for index in operands)
