"""Ops that read or write the positions that the batch names, such as each example's last token."""

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.skipping.facts import StepFacts
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.regions import WHOLE, Region
from shardir.passes.skipping.row_sets import HostRows, Picked, RowSet

_READS = ("aten.gather", "aten.index_select")
_WRITES = ("aten.scatter", "aten.scatter_add", "aten.index_add")
_INDICES = 1
_UPDATES = 2


def picked_by(op: AtenOp, facts: StepFacts, writes: int | None = None) -> Region:
    """Returns the positions that an op reads from its first operand, if indices choose them.

    With `writes`, it returns those that the operand at that index is written to.
    """
    is_pick = op.name in _READS if writes is None else op.name in _WRITES and writes == _UPDATES
    if not is_pick:
        return WHOLE
    axes = facts.axes[op]
    indexed = Stretch.whole(tensor_of(op.operands[0]).shape, op.signature.dim())
    indices = _host_indices(op.operands[_INDICES], axes.examples[_INDICES], facts)
    for number, along in enumerate(axes.positions):
        table = op.operands[0] if writes is None else op.results[0]
        mark = facts.marks.positions.get(table, {}).get(indexed)
        if indices and mark and along[0] == indexed and not mark.window(indexed).overflows:
            return Region({number: RowSet.of(Picked(indices, mark.window(indexed)))})
    return WHOLE


def _host_indices(value: SSAValue, examples: Stretch | None, facts: StepFacts) -> HostRows | None:
    """Returns the indices as a host value. For `gather` they were expanded over the features."""
    op = value.owner
    if original := facts.host.original(value):
        return HostRows(original, examples, None, None)
    if not isinstance(op, AtenOp) or op.name != "aten.expand":
        return None
    before = examples and facts.marks.lines.through(op, 1, examples).stretches[0]
    return _host_indices(op.operands[0], before, facts)
