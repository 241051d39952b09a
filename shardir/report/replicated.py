"""The report's table of the ops whose work several ranks repeat, although their data was split."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.collectives import CollectiveOp, WaitOp
from shardir.dialects.dist.dims import format_axes
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import steps_of
from shardir.passes.sharding.classes import weight_values
from shardir.passes.sharding.views import is_view
from shardir.report.formatting import Table, fold_ops, format_source

_Axes = frozenset[Axis]


def replicated_table(module: ModuleOp) -> Table:
    """Lists the ops with no rule, with a shared generator, or whose operands are gathered for them."""
    reasons = {op: why for function in steps_of(module) for op, why in _reasons(function)}

    def kind(op: AtenOp) -> tuple[str, str, str]:
        return _name(op), format_source(op), reasons[op]

    rows = []
    for where, group in fold_ops(module, reasons, kind):
        name, source, why = kind(group[0])
        rows.append((name, str(len(group)), where, source, why))
    header = ("op", "count", "module", "source", "why")
    return Table("Ops that fell back to replicated", header, rows, frozenset({"count"}))


def _reasons(function: FuncOp) -> Iterable[tuple[AtenOp, str]]:
    """Yields each op of a function that runs replicated, with the reason."""
    weights = weight_values(function)
    gathered: dict[SSAValue, _Axes] = {}
    for op in function.body.block.ops:
        if isinstance(op, CollectiveOp | WaitOp | ReshardOp) or is_view(op):
            for result in op.results:
                if axes := _gathered_axes(result, gathered, is_weight=result in weights):
                    gathered[result] = axes
        elif isinstance(op, AtenOp) and (why := _why(op, gathered)):
            yield op, why


def _gathered_axes(result: OpResult, gathered: dict[SSAValue, _Axes], *, is_weight: bool) -> _Axes:
    """Returns the axes that split the source of a copy or a view, and along which it is replicated.

    ZeRO's axes do not count for a weight, since it is split over those only to be stored.
    """
    source = result.op.operands[result.index]
    before = gathered.get(source, frozenset[Axis]())
    if not is_view(result.op):
        before = before.union(layout_of(source).split_axes)
    return frozenset(
        axis
        for axis in layout_of(result).replica_axes
        if axis in before and not axis.is_microbatch
        if not (is_weight and axis.has_role(AxisRole.ZERO))
    )


def _why(op: AtenOp, gathered: dict[SSAValue, _Axes]) -> str | None:
    if REPLICATED.get(op):
        return 'rng="exact"'
    if not op.has_rule:
        return "no rule"
    axes = {axis for value in op.operands for axis in gathered.get(value, ())}
    for value in (*op.operands, *op.results) if axes else ():
        axes.intersection_update(layout_of(value).replica_axes)
    return f"an operand is gathered over {format_axes(sorted(axes))}" if axes else None


def _name(op: AtenOp) -> str:
    shown = op.inner() if isinstance(op, MapOp) else op
    return str(shown.arg("target", shown.name))
