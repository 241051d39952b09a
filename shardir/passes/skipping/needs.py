"""Finds the rows of each value that can change the step's results, going backwards from those.

With labels [-100, 7, 9, -100] under causal attention, the head needs rows 1 and 2, and the layers
rows 0 to 2. An op that mixes positions needs whole examples, and one that mixes examples needs all.
"""

from functools import reduce
from operator import or_

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.passes.cost.compute import is_product
from shardir.passes.skipping.attentions import Attention
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.op_axes import Grain, sums_rows
from shardir.passes.skipping.picks import picked_by
from shardir.passes.skipping.regions import EMPTY, WHOLE, Region
from shardir.passes.skipping.row_sets import RowSet
from shardir.passes.skipping.supports import Supports, extent_of, sequence_in

_FINITE_ON_ZEROS = frozenset(
    f"aten.{name}"
    for names in (
        "view permute expand to slice slice_backward cat where masked_fill",
        "gather index_select scatter scatter_add index_add",
        "mm bmm sum add sub neg mul maximum minimum max min amax amin tanh tanh_backward",
        "_softmax _safe_softmax _softmax_backward_data native_dropout_backward",
    )
    for name in names.split()
)
"""The ops that may run on whole examples with zeros in the rows that are not needed.

Another op might make a NaN of those, which a product with a zero gradient would then spread.
"""


class Needs:
    """The region that each op must compute."""

    def __init__(self, facts: StepFacts, supports: Supports) -> None:
        self._facts = facts
        self._supports = supports
        self._of_values: dict[SSAValue, Region] = {}
        self.of_ops: dict[AtenOp, Region] = {}
        self.of_attentions: dict[Operation, tuple[RowSet, RowSet]] = {}
        """The queries and the keys that each fused attention runs on."""
        self.keeper: Operation | None = None
        """The last op of the forward pass that is itself the cause of needing every position."""
        self._from_products: set[SSAValue] = set()
        for op in facts.ops:
            if is_product(op) or not self._from_products.isdisjoint(op.operands):
                self._from_products.update(op.results)
        for op in reversed(facts.ops):
            if attention := facts.attentions.get(op):
                self._add_attention(attention)
            elif isinstance(op, AtenOp) and op in facts.axes:
                self._add(op)
            else:
                for operand in op.operands:
                    self._require(operand, WHOLE, op)

    def _wanted(self, value: SSAValue) -> Region:
        return self._of_values.get(value, EMPTY)

    def _add(self, op: AtenOp) -> None:
        axes = self._facts.axes[op]
        results = enumerate(op.results, len(op.operands))
        wanted = reduce(or_, (self._wanted(result).in_op(axes, index) for index, result in results))
        # An op that no product precedes is cheaper to run on zeros than to give rows of its own.
        is_cheap = op.results[0] not in self._from_products and not sums_rows(op, axes)
        region = wanted & (extent_of(axes) if is_cheap else self._supports.of_ops[op])
        if axes.grain is Grain.EXAMPLE and not _is_finite_on_zeros(op):
            region = Region.of_examples(region.examples)
        self.of_ops[op] = region
        for index, operand in enumerate(op.operands):
            read = region & self._supports.selected(op, index)
            if index == 0:
                read &= picked_by(op, self._facts)
            if self._is_mask(operand):
                read = Region.of_examples(region.examples)
            self._require(operand, read.in_tensor(axes, index), op)

    def _is_mask(self, value: SSAValue) -> bool:
        """Returns whether zeros in the place of a value's hidden keys would make them seen."""
        visibility = self._facts.visibility
        is_scores = len(self._facts.marks.positions.get(value, ())) == 2
        return value in visibility.masks or (value in visibility.masked and not is_scores)

    def _add_attention(self, attention: Attention) -> None:
        op = attention.op
        if op.name == "aten.attention":
            stretch = sequence_in(op, 0)
            wanted = reduce(or_, (self._wanted(result).along(stretch) for result in op.results))
        else:
            wanted = self._supports.of(op.operands[0]).along(sequence_in(op, 0))
        queries, keys = self.of_attentions[op] = attention.rows_for(wanted)
        examples = self.of_ops[op] = Region.of_examples(wanted.whole_examples())
        for index, operand in enumerate(op.operands):
            if attention.is_mask(index):
                self._require(operand, examples, None)
            else:
                rows = keys if attention.is_by_key(index) else queries
                self._require(operand, Region({sequence_in(op, index): rows}), None)

    def _require(self, value: SSAValue, region: Region, user: Operation | None) -> None:
        self._of_values[value] = self._wanted(value) | region
        if user is not None and self.keeper is None and self._keeps_all(user, value, region):
            self.keeper = user

    def _keeps_all(self, op: Operation, value: SSAValue, region: Region) -> bool:
        """Returns whether an op needs all positions of a value, and does not just pass that on."""
        if len(self._facts.marks.positions.get(value, ())) != 1 or phase_of(op) != Phase.FORWARD:
            return False
        if self._is_mask(value) or value not in self._from_products:
            return False
        read = region & self._supports.of(value)
        return not any(rows.is_selective for rows in read.sets.values())


def _is_finite_on_zeros(op: AtenOp) -> bool:
    divides_by_number = op.name == "aten.div" and "other" in op.attributes
    return op.name in _FINITE_ON_ZEROS or divides_by_number
