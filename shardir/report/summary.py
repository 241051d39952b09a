"""The lines at the top of a report."""

from collections import Counter
from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects import sizes
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.routing import RouteOp
from shardir.dialects.dist.schedule import FIRST_PASS
from shardir.dialects.dist.symbols import symbols_of
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops, mesh_of, row_plan_of
from shardir.dialects.offload import FetchOp, HostCopy, OffloadOp, offloaded
from shardir.dialects.settings import options_of
from shardir.passes.cost import Estimate
from shardir.report.formatting import format_bytes, format_seconds

_NOT_LISTED = ("cluster", "memory_limit", "stages")
"""Options that have a line or a table of their own."""

_MAX_CAUSES = 3


def summary_of(estimate: Estimate, skipped: str | None = None) -> dict[str, str]:
    """Returns each line's text by its label."""
    module = estimate.module
    lines = {
        "Mesh": _mesh(module),
        "Settings": _settings(module),
        "Predicted time": f"{format_seconds(estimate.seconds)} a step, on {estimate.cluster.name}",
        "Predicted peak memory": _peak(estimate),
    }
    optional = {
        "Sizes": _sizes(module),
        "Rows skipped": skipped or _packing(module),
        "Offloaded": _offloaded(estimate),
        "Experts": _experts(module),
        "First pass": _first_pass(estimate),
        "Planner": record_of(module).plan_note,
    }
    return lines | {label: str(text) for label, text in optional.items() if text}


def _mesh(module: ModuleOp) -> str:
    axes = (axis for axis in mesh_of(module).axes if axis.name != MICROBATCH_AXIS)
    return ", ".join(f"{axis.name} = {axis.size}" for axis in axes)


def _settings(module: ModuleOp) -> str:
    given = options_of(module).given().items()
    listed = ((name, value) for name, value in given if name not in _NOT_LISTED)
    chosen = [f"{name}={value}" for name, value in listed if value or value is False]
    return ", ".join(chosen) or "the defaults"


def _peak(estimate: Estimate) -> str:
    limit = options_of(estimate.module).memory_limit or estimate.cluster.memory
    verdict = "of" if estimate.peak_bytes <= limit else "which is over the limit of"
    return f"{format_bytes(estimate.peak_bytes)} a rank, {verdict} {format_bytes(limit)}"


def _sizes(module: ModuleOp) -> str:
    """Says which values of the symbols the figures are for."""
    symbols = [symbol for symbol in symbols_of(module) if isinstance(symbol, sizes.Symbol)]

    def listed(value_of: Callable[[sizes.Symbol], object]) -> str:
        return ", ".join(f"{symbol} = {value_of(symbol)}" for symbol in symbols)

    timed = listed(sizes.estimate)
    held = listed(sizes.upper_bound)
    return timed if timed == held else f"{timed} for times, and {held} for peak memory"


def _packing(module: ModuleOp) -> str | None:
    """Says what `skip-rows` has done, for a program that has had no batch yet."""
    reasons = record_of(module).rows_kept
    if reasons is None:
        return None
    return "; ".join(["as each batch allows" if row_plan_of(module) else "none", *reasons])


def _offloaded(estimate: Estimate) -> str | None:
    """Says what rests on the host, how much of its memory that takes, and what a step copies."""
    copies = {op: runs for op, runs in estimate.programs.runs.items() if isinstance(op, HostCopy)}
    if not copies:
        return None
    kinds = dict.fromkeys(offloaded(estimate.module))
    if any(isinstance(op, OffloadOp) and phase_of(op) == Phase.FORWARD for op in copies):
        kinds["activations"] = None
    sizes = Counter[type]()
    for op, runs in copies.items():
        sizes[type(op)] += runs * tensor_of(op.result).bytes // len(estimate.programs.ranks)
    return (
        f"{', '.join(kinds)}, in up to {format_bytes(estimate.host_bytes)} of pinned memory a rank. "
        f"The program fetches {format_bytes(sizes[FetchOp])} and offloads {format_bytes(sizes[OffloadOp])}"
    )


def _experts(module: ModuleOp) -> str | None:
    routes = (op for op in body_ops(module) if isinstance(op, RouteOp))
    kinds = dict.fromkeys(map(_expert_placement, routes))
    return f"{'; '.join(kinds)}. Figures are for an even routing" if kinds else None


def _expert_placement(route: RouteOp) -> str:
    count = algebra.size_of(route.expert_dim)
    if not route.axes:
        return f"{count} a layer, all on every rank"
    most = algebra.local_size(route.expert_dim, {axis.name: 0 for axis in route.axes})
    return f"{count} a layer, up to {most} a rank along {algebra.format_axes(route.axes)}"


def _first_pass(estimate: Estimate) -> str | None:
    """Says what a first pass over the microbatches costs, and which ops of the model need it."""
    causes = record_of(estimate.module).first_pass
    if not causes:
        return None
    spans = [span for span in estimate.timing.spans if span.function.startswith(FIRST_PASS)]
    seconds = max(span.end for span in spans) - min(span.start for span in spans) if spans else 0.0
    shown = causes if len(causes) <= _MAX_CAUSES else [*causes[:_MAX_CAUSES], "..."]
    share = f"{format_seconds(seconds)}, or {seconds / estimate.seconds:.0%} of the step"
    return f"{share}, since the whole batch is needed for {', '.join(shown)}"
