"""Finds each value's support: the region outside which it is zero, whatever the weights are.

A mask or an ignored label starts one, and linear ops pass it on. So a gradient has the support of
the loss's rows, widened to their keys at each attention. No op is run outside its support, and
whoever reads a row there gets zeros.
"""

from functools import reduce
from operator import or_

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import tensor_of
from shardir.passes.attention.bias_terms import fill_of
from shardir.passes.attention.positions import KEY, QUERY
from shardir.passes.skipping.attentions import POSITIONS, Attention
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.host_supports import ANDS, rows_where
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.op_axes import OpAxes
from shardir.passes.skipping.picks import picked_by
from shardir.passes.skipping.regions import EMPTY, WHOLE, Link, Region
from shardir.passes.skipping.row_sets import Pattern, RowSet
from shardir.passes.tiling.rows import tensors_of

SOFTMAXES = ("aten._softmax", "aten._safe_softmax")
_TARGETS = {
    "aten.nll_loss_forward": 1,
    "aten.nll_loss2d_forward": 1,
    "aten.nll_loss_backward": 2,
    "aten.nll_loss2d_backward": 2,
}
"""Where the losses have their labels."""
_ZERO_FOR_ZEROS = frozenset(
    f"aten.{name}" for name in ("abs", "relu", "tanh", "minimum", "maximum", "min", "max", "amax")
)
"""Ops that are not linear, but give zero if all their operands are."""


class Supports:
    """The supports of a step's values, and the regions in which its ops give more than zeros."""

    def __init__(self, facts: StepFacts) -> None:
        self._facts = facts
        self._of_values: dict[SSAValue, Region] = {}
        self.of_ops: dict[AtenOp, Region] = {}
        for op, axes in facts.axes.items():
            if attention := facts.attentions.get(op):
                self._add_attention(attention)
                continue
            region = self.of_ops[op] = self._of_op(op)
            for index, result in enumerate(op.results, len(op.operands)):
                if axes.has_rows(index):
                    self._of_values[result] = region.in_tensor(axes, index)

    def of(self, value: SSAValue) -> Region:
        return self._of_values.get(value, WHOLE)

    def where(self, op: AtenOp, index: int, zero: int = 0, negated: bool = False) -> Region:
        """Returns the part of an op's work where an operand is not `zero`, or if `negated`, is."""
        axes = self._facts.axes[op]
        rows = self._facts.host_rows(op, index)
        if rows is None:
            is_plain = zero == 0 and not negated
            return self.of(op.operands[index]).in_op(axes, index) if is_plain else WHOLE
        found = rows_where(self._facts.marks, rows, zero, negated)
        return Region({rows.positions: found}).in_op(axes, index)

    def selected(self, op: AtenOp, index: int) -> Region:
        """Returns where a `where` or `masked_fill` takes an operand. Other ops take all of one."""
        if op.name == "aten.masked_fill" and index != 1:
            return self.where(op, 1, negated=index == 0)
        if op.name == "aten.where" and index != 0:
            return self.where(op, 0, negated=index == 2 or "self" in op.attributes)
        return WHOLE

    def _of_op(self, op: AtenOp) -> Region:
        axes = self._facts.axes[op]
        if op.name == "aten.full":
            return EMPTY if op.arg("fill_value") == 0 else WHOLE
        region = self._own_region(op) & extent_of(axes)
        if _may_divide_by_zero(op):
            return region
        every = [range(len(op.operands))] if op.name in _ZERO_FOR_ZEROS else []
        each = [[index] for index in range(len(op.operands))] if op.name in ANDS else []
        for operands in (*op.rule.linear_but_for_casts, *every, *each):
            terms = (self._term(op, index) for index in sorted(operands))
            region &= reduce(or_, terms)
        return region

    def _term(self, op: AtenOp, index: int) -> Region:
        """Returns where an operand in which the op is linear adds something to the result."""
        region = self.where(op, index) & self.selected(op, index)
        return region & picked_by(op, self._facts, writes=index)

    def _own_region(self, op: AtenOp) -> Region:
        """Returns where an op gives more than zeros, for a reason other than being linear."""
        if op.name in _TARGETS and not op.arg("reduction"):
            return self.where(op, _TARGETS[op.name], zero=op.arg("ignore_index"))
        if op.name in SOFTMAXES or _is_argmax(op):
            return self._seen_keys(op, 0, self._facts.visibility.of_softmax(op))
        # A softmax's gradient has its result as a factor, and a maximum's goes where that was.
        if op.name == "aten._softmax_backward_data" and (link := self.of(op.operands[1]).link):
            is_as_made = link.keys == Stretch.whole(tensor_of(op.operands[1]).shape, KEY)
            return self._seen_keys(op, 1, link.pattern if is_as_made else None)
        if op.name == "aten.scatter" and fill_of(op.operands[0]) == 0:
            peak = op.operands[1].owner
            is_same_dim = op.signature.dim() == len(tensor_of(op.operands[0]).shape) - 1
            if isinstance(peak, AtenOp) and _is_argmax(peak) and is_same_dim:
                link = self.of_ops.get(peak, WHOLE).link
                return self._seen_keys(op, len(op.operands), link and link.pattern)
        return WHOLE

    def _seen_keys(self, op: AtenOp, index: int, pattern: Pattern | None) -> Region:
        """Returns the part of an op's work at the keys that its tensor of scores at `index` sees."""
        shape = tensor_of(tensors_of(op)[index]).shape
        lines = [along[index] for along in self._facts.axes[op].positions]
        ends = [Stretch.whole(shape, dim) for dim in (QUERY, KEY)] if len(shape) > 1 else []
        if pattern is None or not ends or not all(end in lines for end in ends):
            return WHOLE
        queries, keys = map(lines.index, ends)
        return Region(WHOLE.sets, Link(queries, keys, pattern))

    def _add_attention(self, attention: Attention) -> None:
        op = attention.op
        if op.name == "aten.attention":
            return
        queries, keys = attention.rows_for(self.of(op.operands[0]).along(sequence_in(op, 0)))
        for index, result in enumerate(op.results[:3], len(op.operands)):
            rows = keys if attention.is_by_key(index) else queries
            self._of_values[result] = Region({sequence_in(op, index): rows})


def _may_divide_by_zero(op: AtenOp) -> bool:
    """Returns whether zeros may become NaNs that the model then looks at, as `nanmean` does."""
    return op.name == "aten.div" and len(op.operands) == 2 and phase_of(op) == Phase.FORWARD


def _is_argmax(op: AtenOp) -> bool:
    return op.name == "aten.max" and len(op.results) == 2


def extent_of(axes: OpAxes) -> Region:
    """Returns all of an op's work, which has only some positions if its tensors are slices."""
    region = WHOLE
    for number, along in enumerate(axes.positions):
        if along.line.is_independent and not along.window.is_whole:
            region &= Region({number: RowSet.of(along.window)})
    return region


def sequence_in(op: AtenOp, index: int) -> Stretch:
    """Returns the stretch of positions in a tensor of an attention op."""
    return Stretch.whole(tensor_of(tensors_of(op)[index]).shape, POSITIONS)
