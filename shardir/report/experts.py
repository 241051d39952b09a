"""The summary's lines on experts, and on the first pass that a loss of the whole batch takes."""

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.routing import RouteOp
from shardir.dialects.dist.schedule import FIRST_PASS
from shardir.dialects.module import body_ops
from shardir.passes.cost import Estimate
from shardir.report.formatting import format_seconds

_MAX_CAUSES = 3


def experts_line(module: ModuleOp) -> dict[str, str]:
    kinds = dict.fromkeys(_placement(op) for op in body_ops(module) if isinstance(op, RouteOp))
    return {"Experts": f"{'; '.join(kinds)}. Figures are for an even routing"} if kinds else {}


def _placement(route: RouteOp) -> str:
    count = algebra.size_of(route.expert_dim)
    if not route.axes:
        return f"{count} a layer, all on every rank"
    most = algebra.local_size(route.expert_dim, {axis.name: 0 for axis in route.axes})
    return f"{count} a layer, up to {most} a rank along {algebra.format_axes(route.axes)}"


def first_pass_line(estimate: Estimate) -> dict[str, str]:
    causes = record_of(estimate.module).first_pass
    if not causes:
        return {}
    spans = [span for span in estimate.timing.spans if span.function.startswith(FIRST_PASS)]
    seconds = max(span.end for span in spans) - min(span.start for span in spans) if spans else 0.0
    listed = ", ".join(causes[:_MAX_CAUSES]) + ", ..." * (len(causes) > _MAX_CAUSES)
    share = f"{format_seconds(seconds)}, or {seconds / estimate.seconds:.0%} of the step"
    return {"First pass": f"{share}, since the whole batch is needed for {listed}"}
