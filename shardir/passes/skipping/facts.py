"""The structure of a step, which all the later analyses read."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.attention_masks import attentions_in
from shardir.dialects.aten.op import AtenOp
from shardir.passes.dataflow import looked_up
from shardir.passes.skipping.attentions import Attention, attention_of
from shardir.passes.skipping.batch_values import BatchValues
from shardir.passes.skipping.marks import Marks
from shardir.passes.skipping.op_axes import OpAxes, axes_of
from shardir.passes.skipping.row_sets import HostRows
from shardir.passes.skipping.visibility import Visibility


class StepFacts:
    """A step's host values, marks and masks, and the axes of its ops.

    Reading masks may emit ops that nothing uses, which the caller must erase.
    """

    def __init__(self, step: FuncOp, batch: Sequence[SSAValue]) -> None:
        self.ops: Sequence[Operation] = list(step.body.block.ops)
        self.host = BatchValues(step, batch)
        tables = looked_up(batch, self.ops)
        self.marks = Marks(step, [each for each in batch if each not in tables], self.host)
        self.visibility = Visibility(self.marks)
        self.axes: dict[AtenOp, OpAxes] = {}
        """For each op that treats each example on its own, in program order."""
        for op in self.ops:
            if isinstance(op, AtenOp) and (axes := axes_of(op, self.marks)):
                self.axes[op] = axes
        self.attentions: dict[Operation, Attention] = {}
        for op in attentions_in(step):
            if op in self.axes and (found := attention_of(op, self.marks, self.visibility)):
                self.attentions[op] = found

    def host_rows(self, op: AtenOp, index: int) -> HostRows | None:
        """Returns an operand as the op sees its rows, if it is a host value with one sequence."""
        axes = self.axes[op]
        value = self.host.original(op.operands[index])
        lines = [along for along in axes.positions if along[index]]
        if value is None or len(lines) > 1:
            return None
        if not lines:
            return HostRows(value, axes.examples[index], None, None)
        window = lines[0].window_at(index)
        if window is None or window.overflows:
            return None
        return HostRows(value, axes.examples[index], lines[0][index], window)
