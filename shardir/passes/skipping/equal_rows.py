"""Finds the values that are equal in two rows whenever their examples begin alike up to there.

"Alike" is decided by the *inputs*: the host values that attention's operands and masks are made
from, such as the tokens and the padding mask. Labels are not among them, so two answers to one
prompt share the prompt's rows. A score is equal if the examples are alike up to its query and its
key, which is why only a causal attention keeps prefixes equal.
"""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.sizes import Size
from shardir.passes.attention.bias_terms import fill_of
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.needs import Needs
from shardir.passes.skipping.op_axes import Grain
from shardir.passes.skipping.row_sets import NOTHING, HostRows, Nonzero, Pattern, RowSet
from shardir.passes.skipping.supports import SOFTMAXES


class EqualRows:
    """The inputs that decide which rows are equal, and the values that then are."""

    def __init__(self, facts: StepFacts, needs: Needs) -> None:
        self._facts = facts
        self._needs = needs
        self.inputs: dict[HostRows, None] = {}
        """Empty if no rows can be shared."""
        self.obstacle: Operation | None = None
        """The op that keeps rows from being shared, if one does."""
        self.length: Size | None = None
        self.is_causal = True
        """If not, a row depends on later ones, so only whole examples can be equal."""
        self.alone = NOTHING
        """The examples that can share nothing, since a query in them attends to every key."""
        self._values: set[SSAValue] = set()
        if facts.host.examples != 1:
            self._collect_inputs([op for op in facts.ops if self._is_attention(op)])
        if self.obstacle:
            self.inputs.clear()
        for op in facts.axes if self.inputs else ():
            if self._passes_equality(op) and self.are_equal(op, range(len(op.operands))):
                self._values.update(op.results)

    def __contains__(self, value: SSAValue) -> bool:
        return value in self._values

    def are_equal(self, op: AtenOp, operands: Iterable[int]) -> bool:
        """Returns whether these operands of an op are the same in rows that are shared."""
        return bool(self.inputs) and all(self._is_equal(op, index) for index in operands)

    def pattern_in(self, op: AtenOp) -> Pattern | None:
        """Returns the pattern that limits an op's work on scores, if prefixes can go through it."""
        attention = self._facts.attentions.get(op)
        link = self._needs.of_ops[op].link
        pattern = attention.pattern if attention else link and link.pattern
        if pattern is None or not pattern.is_self or pattern.documents:
            return None
        return pattern if pattern.is_causal or not self.is_causal else None

    def _is_attention(self, op: Operation) -> bool:
        """Returns whether an op is an attention of the forward pass, or the softmax in one."""
        is_softmax = op.name in SOFTMAXES and len(self._lines_of(op)) == 2
        return (is_softmax or op.name == "aten.attention") and phase_of(op) == Phase.FORWARD

    def _lines_of(self, op: Operation) -> list[Size]:
        axes = self._facts.axes.get(op) if isinstance(op, AtenOp) else None
        return [along.mark.length for along in axes.positions] if axes else []

    def _is_equal(self, op: AtenOp, index: int) -> bool:
        value = op.operands[index]
        is_fill = fill_of(value) is not None
        if self._facts.axes[op].examples[index] is None or value in self._values or is_fill:
            return True
        return self._facts.host_rows(op, index) in self.inputs

    def _passes_equality(self, op: Operation) -> bool:
        """Returns whether equal operands give an op equal results."""
        if not isinstance(op, AtenOp) or op.is_random or op not in self._facts.axes:
            return False
        axes = self._facts.axes[op]
        if op.name in REQUIRED_OPERANDS:
            return op.name == "aten.attention" and self.pattern_in(op) is not None
        if axes.grain is Grain.ROW:
            return True
        result = len(op.operands)
        kept = [along.line.is_independent and bool(along[result]) for along in axes.positions]
        if len(kept) != 2 or not axes.examples[result]:
            return False
        link = self._needs.of_ops[op].link
        return all(kept) or bool(link and self.pattern_in(op) and kept[link.queries])

    def _collect_inputs(self, attentions: list[Operation]) -> None:
        """Walks back from the attentions to the host values, and notes any obstacle on the way."""
        for op in attentions:
            self._note_pattern(op)
        wanted = set(attentions)
        for op in filter(wanted.__contains__, reversed(self._facts.ops)):
            lengths = self._lines_of(op)
            if self.length is None and lengths:
                self.length = lengths[0]
            if not self._passes_equality(op) or any(each != self.length for each in lengths):
                self.obstacle = op
                continue
            assert isinstance(op, AtenOp)
            examples = self._facts.axes[op].examples
            for index in filter(examples.__getitem__, range(len(op.operands))):
                rows = self._facts.host_rows(op, index)
                owner = op.operands[index].owner
                if rows and (rows.window is None or rows.window.is_whole):
                    self.inputs[rows] = None
                elif isinstance(owner, Operation) and op.operands[index] not in self._facts.host:
                    wanted.add(owner)
                else:
                    self.obstacle = op

    def _note_pattern(self, op: Operation) -> None:
        region = self._needs.of_ops.get(op) if isinstance(op, AtenOp) else None
        if attention := self._facts.attentions.get(op):
            pattern = attention.pattern
            queries, _ = self._needs.of_attentions[op]
        elif region and region.link:
            pattern = region.link.pattern
            queries = region.along(region.link.queries)
        else:
            return
        self.is_causal &= pattern.is_causal
        if pattern.is_finite:
            hidden = RowSet((Nonzero(each.of, negated=True),) for each in pattern.keys)
            self.alone |= (queries & hidden).whole_examples()
