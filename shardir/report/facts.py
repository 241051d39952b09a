"""The contents of a report, apart from their form. They stay as they are when the program changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import basename
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import format_axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import origin_of, position_of
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.symbols import symbols_of
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, is_tensor, layout_of, tensor_of
from shardir.dialects.module import mesh_of, states_of, steps_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Symbol, upper_bound
from shardir.dialects.sizes import estimate as at_examples
from shardir.dialects.sizes.syntax import format_shape
from shardir.passes.cost import Estimate
from shardir.passes.cost.heap import KINDS, Usage
from shardir.passes.cost.timing import StageSpan, transfer_seconds
from shardir.passes.resharding import collectives_of
from shardir.report.budget import budget_rows
from shardir.report.experts import experts_line, first_pass_line
from shardir.report.formatting import fold, format_bytes, format_seconds

_NOT_LISTED = ("cluster", "memory_limit", "stages")
"""Options that have a line or a table of their own."""


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: frozenset[str] = frozenset()
    """The columns that are aligned to the right."""


@dataclass(frozen=True)
class Facts:
    summary: dict[str, str]
    tensors: Table
    layouts: list[Layout]
    """For each row of `tensors`."""
    collectives: Table
    replicated: Table
    memory: Table
    budget: Table
    """It has no rows unless the limit took tiles or recomputation."""
    time: Table
    ranks: list[str]
    """A name for each kind of rank: one for each stage."""
    usage: list[tuple[float, Usage]]
    """The fullest rank's memory, up to each moment."""
    spans: list[StageSpan]
    seconds: float


def gather(estimate: Estimate) -> Facts:
    ranks, (tensors, layouts) = _rank_names(estimate), _tensors(estimate)
    fullest = estimate.peaks.index(max(estimate.peaks, key=sum))
    return Facts(
        summary=_summary(estimate),
        tensors=tensors,
        layouts=layouts,
        collectives=_collectives(estimate),
        replicated=_replicated(estimate.module),
        memory=_memory(estimate, ranks),
        budget=Table("Memory budget", ("what", "chosen"), budget_rows(record_of(estimate.module).savings)),
        time=_time(estimate, ranks),
        ranks=ranks,
        usage=_over_time(estimate.timing.ends[fullest], estimate.memories[fullest].usage),
        spans=estimate.timing.spans,
        seconds=estimate.seconds,
    )


def _over_time(ends: list[float], events: list[list[Usage]]) -> list[tuple[float, Usage]]:
    return [
        (start + (end - start) * (i + 1) / len(samples), usage)
        for start, end, samples in zip([0.0, *ends], ends, events, strict=False)
        for i, usage in enumerate(samples)
    ]


def _summary(estimate: Estimate) -> dict[str, str]:
    module, mesh, cluster = estimate.module, mesh_of(estimate.module), estimate.cluster
    limit = options_of(module).memory_limit or cluster.memory
    chosen = [
        f"{name}={value}" for name, value in options_of(module).given().items() if value and name not in _NOT_LISTED
    ]
    verdict = "of" if estimate.peak_bytes <= limit else "which is over the limit of"
    return (
        {
            "Mesh": ", ".join(f"{axis.name} = {axis.size}" for axis in mesh.axes if axis.name != MICROBATCH_AXIS),
            "Settings": ", ".join(chosen) or "the defaults",
            "Predicted time": f"{format_seconds(estimate.seconds)} a step, on {cluster.name}",
            "Predicted peak memory": f"{format_bytes(estimate.peak_bytes)} a rank, {verdict} {format_bytes(limit)}",
        }
        | _sizes_line(module)
        | experts_line(module)
        | first_pass_line(estimate)
        | ({"Planner": str(note)} if (note := record_of(module).plan_note) else {})
    )


def _sizes_line(module: ModuleOp) -> dict[str, str]:
    """The values of the symbols that the figures are for."""
    sizes = [symbol for symbol in symbols_of(module) if isinstance(symbol, Symbol)]
    timed, held = (", ".join(f"{size} = {at(size)}" for size in sizes) for at in (at_examples, upper_bound))
    return {"Sizes": timed if timed == held else f"{timed} for times, and {held} for peak memory"} if sizes else {}


def _rank_names(estimate: Estimate) -> list[str]:
    ranks = estimate.programs.ranks
    varying = [name for name in ranks[0] if any(coords[name] for coords in ranks)]
    return [", ".join(f"{name} = {coords[name]}" for name in varying) or "each rank" for coords in ranks]


def _tensors(estimate: Estimate) -> tuple[Table, list[Layout]]:
    states = states_of(estimate.module).values()
    slots = {state.of: layout_of(state.type) for state in states if state.role in ("master", "moment")}
    entries = [
        (" = ".join((state.symbol, *state.aliases)), state.tensor, slots.get(state.symbol), _why(state))
        for state in states
        if state.role == "parameter"
    ]
    arguments = filter(is_tensor, estimate.programs.entry.args)
    entries += [(f"%{a.name_hint or f'arg{a.index}'}", tensor_of(a), None, "an input") for a in arguments]
    rows, layouts = [], []
    for name, ((_, tensor, slot, why), *others) in fold(entries, lambda entry: entry[0], lambda entry: entry[1:]):
        assert tensor.layout is not None
        state = "" if slot is None else "the same" if slot == tensor.layout else slot.notation
        size = format_bytes(tensor.bytes * (1 + len(others)))
        rows.append((name, _format_type(tensor), str(tensor.layout), state, size, why))
        layouts.append(tensor.layout)
    header = ("name", "type", "layout", "optimizer state", "bytes a rank", "why")
    return Table("Layouts", header, rows, frozenset({"bytes a rank"})), layouts


def _why(state: StateOp) -> str:
    inferred = "follows from its uses" if layout_of(state.type).split_axes else "nothing asks for a split"
    return state.why or inferred


def _collectives(estimate: Estimate) -> Table:
    runs = {op: n for op, n in estimate.programs.runs.items() if isinstance(op, ops.CollectiveOp | ExchangeOp)}
    groups = fold(runs, lambda op: origin_of(op).module, lambda op: (op.name, _unstaged(op), _phase(op), _source(op)))
    timed = []
    for module, group in groups:
        op, senders = group[0], [(estimate.programs.holders(layout_of(op.operands[0])), runs[op]) for op in group]
        count = max(sum(n for ranks, n in senders if rank in ranks) for rank in range(len(estimate.programs.ranks)))
        size, sent = _sizes(op)
        seconds = count * transfer_seconds(op, estimate.cluster)
        figures = (str(count), format_bytes(size), format_bytes(count * sent), format_seconds(seconds))
        what = (op.name.removeprefix("dist."), format_axes(op.axes), *figures, _change(op), _phase(op))
        timed.append((seconds, (*what, module, _source(op))))
    numeric = ("count", "bytes each", "sent a rank", "time")
    header = ("op", "axis", *numeric, "change", "phase", "module", "source")
    return Table("Collectives", header, [row for _, row in sorted(timed, key=lambda t: -t[0])], frozenset(numeric))


def _sizes(op: ops.CollectiveOp | ExchangeOp) -> tuple[int, int]:
    """The bytes of an op's tensors on a rank, and those that the rank sends."""
    if isinstance(op, ExchangeOp):
        return tensor_of(op.operands[0]).bytes, op.sent_bytes
    sent = ITEM_SIZES[op.changes[0][0].dtype] * sum(step.traffic for step in collectives_of(op))
    return sum(max(old.bytes, new.bytes) for old, new in op.changes), sent


def _change(op: ops.CollectiveOp | ExchangeOp) -> str:
    if isinstance(op, ExchangeOp):
        return f"{layout_of(op.operands[0]).notation} -> {layout_of(op.results[0]).notation}"
    if len(op.changes) > 1:
        return f"a bucket of {len(op.changes)} tensors"
    source, target = op.layouts[0]
    return f"{source.notation} -> {target.notation}"


def _unstaged(op: ops.CollectiveOp | ExchangeOp) -> tuple[object, ...]:
    """What a collective does, without its stage, so that the same one in all layers becomes one row."""
    return op.axes, tensor_of(op.operands[0]).dtype, *(layout_of(type_).on(()) for type_ in op.global_types)


def _replicated(module: ModuleOp) -> Table:
    body = (op for function in steps_of(module) for op in function.body.block.ops if isinstance(op, AtenOp))
    found = {op: op.arg("target", op.name) for op in body if not op.has_rule or REPLICATED.get(op)}
    rows = [
        (str(found[op]), str(1 + len(others)), name, _source(op), 'rng="exact"' if REPLICATED.get(op) else "no rule")
        for name, (op, *others) in fold(found, lambda op: origin_of(op).module, lambda op: (found[op], _source(op)))
    ]
    return Table(
        "Ops that fell back to replicated", ("op", "count", "module", "source", "why"), rows, frozenset({"count"})
    )


def _memory(estimate: Estimate, ranks: list[str]) -> Table:
    used = [i for i in range(len(KINDS)) if any(peak[i] for peak in estimate.peaks)]
    header = ("at the peak", *(KINDS[i] for i in used), "total")
    rows = [
        (rank, *(format_bytes(peak[i]) for i in used), format_bytes(sum(peak)))
        for rank, peak in zip(ranks, estimate.peaks, strict=True)
    ]
    return Table("Memory", header, rows, frozenset(header[1:]))


def _time(estimate: Estimate, ranks: list[str]) -> Table:
    header, rows = ("in a step", "compute", "exposed communication", "idle"), []
    for rank, clock in zip(ranks, estimate.timing.clocks, strict=True):
        idle = max(estimate.seconds - clock.compute - clock.communication, 0)
        rows.append((rank, *map(format_seconds, (clock.compute, clock.communication, idle))))
    return Table("Time", header, rows, frozenset(header[1:]))


def _phase(op: Operation) -> str:
    return origin_of(op).phase


def _source(op: Operation) -> str:
    origin = origin_of(op)
    if origin.file:
        return f"{basename(origin.file)}:{origin.line}"
    return "" if origin.module else basename(position_of(op) or "")


def _format_type(tensor: Tensor) -> str:
    return format_shape(tensor.shape, tensor.dtype)
