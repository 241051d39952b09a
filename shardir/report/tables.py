"""The report's tables, but for that of the collectives."""

from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import Tensor, is_tensor, layout_of, tensor_of
from shardir.dialects.module import states_of
from shardir.dialects.sizes.syntax import format_shape
from shardir.passes.cost import Estimate
from shardir.passes.cost.heap import KINDS
from shardir.report.formatting import Table, fold, format_bytes, format_seconds


class _LaidOut(NamedTuple):
    """A parameter or an input."""

    name: str
    tensor: Tensor
    optimizer_layout: Layout | None
    why: str


def layouts_table(estimate: Estimate) -> tuple[Table, list[Layout]]:
    """Returns the table of the parameters and the inputs, and each row's layout."""
    rows = []
    layouts = []
    for name, group in fold(_laid_out(estimate), lambda each: each.name, lambda each: each[1:]):
        _, tensor, optimizer_layout, why = group[0]
        assert tensor.layout is not None
        type_ = format_shape(tensor.shape, tensor.dtype)
        state = _format_optimizer_layout(optimizer_layout, tensor.layout)
        size = format_bytes(tensor.bytes * len(group))
        rows.append((name, type_, str(tensor.layout), state, size, why))
        layouts.append(tensor.layout)
    header = ("name", "type", "layout", "optimizer state", "bytes a rank", "why")
    return Table("Layouts", header, rows, frozenset({"bytes a rank"})), layouts


def _laid_out(estimate: Estimate) -> Iterator[_LaidOut]:
    states = states_of(estimate.module).values()
    slots = (state for state in states if state.role in ("master", "moment"))
    optimizer_layouts = {slot.of: layout_of(slot.type) for slot in slots}
    for state in states:
        if state.role == "parameter":
            name = " = ".join((state.symbol, *state.aliases))
            yield _LaidOut(name, state.tensor, optimizer_layouts.get(state.symbol), _why(state))
    for argument in filter(is_tensor, estimate.programs.entry.args):
        name = argument.name_hint or f"arg{argument.index}"
        yield _LaidOut(f"%{name}", tensor_of(argument), None, "an input")


def _why(state: StateOp) -> str:
    if state.why:
        return state.why
    is_split = layout_of(state.type).split_axes
    return "follows from its uses" if is_split else "nothing asks for a split"


def _format_optimizer_layout(layout: Layout | None, of_parameter: Layout) -> str:
    if layout is None:
        return ""
    return "the same" if layout == of_parameter else layout.notation


def memory_table(estimate: Estimate, ranks: list[str]) -> Table:
    """Lists what each of the named `ranks` holds at its peak."""
    used = [kind for kind in range(len(KINDS)) if any(peak[kind] for peak in estimate.peaks)]
    header = ("at the peak", *(KINDS[kind] for kind in used), "total")
    rows = [
        (rank, *(format_bytes(peak[kind]) for kind in used), format_bytes(sum(peak)))
        for rank, peak in zip(ranks, estimate.peaks, strict=True)
    ]
    return Table("Memory", header, rows, frozenset(header[1:]))


def budget_table(module: ModuleOp) -> Table:
    """Says what `fit-memory` gave up to meet the memory limit. Without that it has no rows."""
    savings = record_of(module).savings
    rows = [] if savings is None else _budget_rows(savings)
    return Table("Memory budget", ("what", "chosen"), rows)


def _budget_rows(savings: Mapping[str, Any]) -> list[tuple[str, str]]:
    groups = fold(savings["tiles"].items(), name=itemgetter(0), rest=itemgetter(1))
    tiles = ", ".join(f"{name or 'the model'} in {count}" for name, ((_, count), *_) in groups)
    recomputed = ", ".join(f"{name} x {count}" for name, count in savings["recomputed"].items())
    added = format_seconds(max(savings["added_seconds"], 0))
    saved = format_seconds(max(savings["saved_seconds"], 0))
    plain_peak = format_bytes(savings["plain_bytes"])
    higher_limit = format_bytes(savings["more_bytes"])
    return [
        ("tiles", tiles or "none"),
        ("recomputed", recomputed or "nothing"),
        ("cost", f"{added} a step; without them the peak would be {plain_peak}"),
        ("with more memory", f"a limit of {higher_limit} would save {saved} a step"),
    ]


def time_table(estimate: Estimate, ranks: list[str]) -> Table:
    """Lists what each of the named `ranks` spends the step on."""
    header = ("in a step", "compute", "exposed communication", "idle")
    rows = []
    for rank, clock in zip(ranks, estimate.timing.clocks, strict=True):
        idle = max(estimate.seconds - clock.compute - clock.communication, 0)
        rows.append((rank, *map(format_seconds, (clock.compute, clock.communication, idle))))
    return Table("Time", header, rows, frozenset(header[1:]))
