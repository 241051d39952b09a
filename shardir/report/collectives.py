"""The report's table of the collectives: what each moves, how often, and for which source line."""

from collections.abc import Hashable, Sequence

from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.dims import format_axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.origin import phase_of
from shardir.dialects.dist.types import ITEM_SIZES, layout_of, tensor_of
from shardir.passes.cost import Estimate
from shardir.passes.cost.programs import RankPrograms
from shardir.passes.cost.timing import transfer_seconds
from shardir.passes.resharding import collectives_of
from shardir.report.formatting import Table, fold_ops, format_bytes, format_seconds, format_source

_Sender = CollectiveOp | ExchangeOp

_NUMERIC = ("count", "bytes each", "sent a rank", "time")
_HEADER = ("op", "axis", *_NUMERIC, "change", "phase", "module", "source")


def collectives_table(estimate: Estimate) -> Table:
    """Lists the collectives, the slowest first. The same one in all layers is one row."""
    senders = [op for op in estimate.programs.runs if isinstance(op, _Sender)]
    timed = []
    for module, group in fold_ops(estimate.programs.module, senders, _kind):
        op = group[0]
        count = _most_runs(group, estimate.programs)
        seconds = count * transfer_seconds(op, estimate.cluster)
        timed.append((seconds, _row(op, count, seconds, module)))
    timed.sort(key=lambda pair: -pair[0])
    return Table("Collectives", _HEADER, [row for _, row in timed], frozenset(_NUMERIC))


def _kind(op: _Sender) -> Hashable:
    """Returns all that a row shows of an op but its module, whichever stage it is on."""
    dtype = tensor_of(op.operands[0]).dtype
    unstaged = tuple(layout_of(type_).on(()) for type_ in op.global_types)
    return op.name, op.axes, dtype, unstaged, phase_of(op), format_source(op)


def _most_runs(ops: Sequence[_Sender], programs: RankPrograms) -> int:
    """Returns how often in a step the busiest rank runs one of `ops`."""
    by_rank = [0] * len(programs.ranks)
    for op in set(ops):
        for rank in programs.holders(layout_of(op.operands[0])):
            by_rank[rank] += programs.runs[op]
    return max(by_rank)


def _row(op: _Sender, count: int, seconds: float, module: str) -> tuple[str, ...]:
    size, sent = _sizes(op)
    return (
        op.name.removeprefix("dist."),
        format_axes(op.axes),
        str(count),
        format_bytes(size),
        format_bytes(count * sent),
        format_seconds(seconds),
        _change(op),
        phase_of(op),
        module,
        format_source(op),
    )


def _sizes(op: _Sender) -> tuple[int, int]:
    """Returns the bytes of an op's tensors on a rank, and those that the rank sends."""
    if isinstance(op, ExchangeOp):
        return tensor_of(op.operands[0]).bytes, op.sent_bytes
    item_size = ITEM_SIZES[op.changes[0][0].dtype]
    sent = item_size * sum(step.traffic for step in collectives_of(op))
    return sum(max(old.bytes, new.bytes) for old, new in op.changes), sent


def _change(op: _Sender) -> str:
    if isinstance(op, ExchangeOp):
        return f"{layout_of(op.operands[0]).notation} -> {layout_of(op.results[0]).notation}"
    if len(op.changes) > 1:
        return f"a bucket of {len(op.changes)} tensors"
    source, target = op.layouts[0]
    return f"{source.notation} -> {target.notation}"
