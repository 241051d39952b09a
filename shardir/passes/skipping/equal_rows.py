"""Finds the values that are equal in two rows whenever their examples begin alike up to there.

"Alike" is decided by the *inputs*: the host values that attention's operands and masks are made
from, such as the tokens and the padding mask. Labels are not among them, so two answers to one
prompt share the prompt's rows.
"""

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.op_axes import Grain
from shardir.passes.skipping.row_sets import HostRows


class EqualRows:
    """The inputs that decide which rows are equal, and the ops whose results then are."""

    def __init__(self, facts: StepFacts) -> None:
        self._facts = facts
        self.inputs: dict[HostRows, None] = {}
        self.obstacle: Operation | None = None
        """The op that keeps rows from being shared, if one does."""
        self.is_causal = True
        """If not, a row depends on later ones, so only whole examples can be equal."""
        self._values: set[SSAValue] = set()
        attentions = [op for op in facts.ops if op.name == "aten.attention"]
        first_pass = [op for op in attentions if phase_of(op) == Phase.FORWARD]
        if first_pass and facts.host.examples != 1:
            self._collect_inputs(first_pass)
        if self.obstacle:
            self.inputs.clear()
        for op in facts.axes if self.inputs else ():
            if self._passes_equality(op) and self.are_equal(op, range(len(op.operands))):
                self._values.update(op.results)

    def __contains__(self, value: SSAValue) -> bool:
        return value in self._values

    def are_equal(self, op: AtenOp, operands: range | list[int]) -> bool:
        """Returns whether these operands of an op are the same in rows that are shared."""
        return bool(self.inputs) and all(self._is_equal(op, index) for index in operands)

    def _is_equal(self, op: AtenOp, index: int) -> bool:
        if attention := self._facts.attentions.get(op):
            if attention.is_mask(index):
                return all(rows in self.inputs or not rows.examples for rows in attention.inputs)
        elif self._facts.axes[op].examples[index] is None:
            return True
        value = op.operands[index]
        is_fill = isinstance(value.owner, AtenOp) and value.owner.name == "aten.full"
        return value in self._values or is_fill or self._facts.host_rows(op, index) in self.inputs

    def _passes_equality(self, op: Operation) -> bool:
        """Returns whether equal operands give an op equal results."""
        if not isinstance(op, AtenOp) or op.is_random or op not in self._facts.axes:
            return False
        if op.name not in REQUIRED_OPERANDS:
            return self._facts.axes[op].grain is Grain.ROW
        attention = self._facts.attentions.get(op)
        if attention is None or op.name != "aten.attention":
            return False
        return attention.can_pack and attention.pattern.is_self and not attention.pattern.documents

    def _collect_inputs(self, attentions: list[Operation]) -> None:
        """Walks back from the attentions to the host values, and stops at an obstacle."""
        wanted = set(attentions)
        lengths = set()
        for op in reversed(self._facts.ops):
            if op not in wanted:
                continue
            if not self._passes_equality(op):
                self.obstacle = op
                continue
            assert isinstance(op, AtenOp)
            axes = self._facts.axes[op]
            lengths.update(along.mark.length for along in axes.positions)
            operands = range(len(op.operands))
            if attention := self._facts.attentions.get(op):
                self.is_causal &= attention.pattern.is_causal
                self.inputs |= dict.fromkeys(rows for rows in attention.inputs if rows.examples)
                operands = range(REQUIRED_OPERANDS[op.name])
            for index in filter(axes.examples.__getitem__, operands):
                rows = self._facts.host_rows(op, index)
                owner = op.operands[index].owner
                if rows and (rows.window is None or rows.window.is_whole):
                    self.inputs[rows] = None
                elif isinstance(owner, Operation) and not rows:
                    wanted.add(owner)
                else:
                    self.obstacle = op
            if len(lengths) > 1:
                self.obstacle = self.obstacle or op
