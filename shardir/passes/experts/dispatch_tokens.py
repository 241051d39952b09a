"""The `dispatch-tokens` pass, which sends tokens to their experts, so that weights stay put."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.experts import ids_of, is_expert_op
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, with_layout
from shardir.dialects.module import body_ops, mesh_of, steps_of
from shardir.passes.experts.region import ExpertRegion
from shardir.passes.experts.repeated_ids import share_repeated_ids
from shardir.passes.remarks import remark
from shardir.passes.sharding.inference import infer_layouts


@dataclass(frozen=True)
class DispatchTokens(ModulePass):
    """Makes the expert ops, and the activations between them, run on rows that are sorted by
    expert.

    Needs `propagate`. The ops that share their `ids` get one `dist.route`. Rows enter through
    `dist.dispatch` and leave through `dist.combine`, which are all-to-alls over the axes that split
    the experts, and local if none does. No expert's weight is gathered over those axes, and no
    gradient is reduced over them. The backward phase reuses the route and the sorted rows of the
    forward one. A layer that `torch.utils.checkpoint` runs again reuses its route.
    """

    name = "dispatch-tokens"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if mesh_of(op).size_for(AxisRole.EXPERT) > 1 and not any(map(is_expert_op, body_ops(op))):
            remark(
                op,
                "no experts were found in the step, so the axis 'ep' is only more data parallelism",
            )
        gradients = [gradient for function in steps_of(op) for gradient in _dispatch(function)]
        reopened = sum(map(_reopen_users, gradients))
        if reopened:
            infer_layouts(op)


def _dispatch(function: FuncOp) -> list[SSAValue]:
    """Rewrites each routing of a function, and returns the gradients of the experts' weights."""
    ops = list(function.body.block.ops)
    expert_ops = (op for op in ops if isinstance(op, AtenOp) and is_expert_op(op))
    unsorted = [op for op in expert_ops if not op.arg("sorted")]
    if not unsorted:
        return []
    share_repeated_ids(ops, unsorted)
    by_ids: dict[SSAValue, list[AtenOp]] = {}
    for op in unsorted:
        by_ids.setdefault(ids_of(op), []).append(op)
    positions = {op: index for index, op in enumerate(ops)}
    gradients: list[SSAValue] = []
    for members in by_ids.values():
        gradients += ExpertRegion(members, positions).dispatch()
    return gradients


def _reopen_users(gradient: SSAValue) -> int:
    """Clears the layouts that follow from a gradient's old one, and returns how many.

    Those ops took the gradient for a partial sum of all experts, but now each rank has its own
    experts' part.
    """
    count = 0
    for op in {use.operation for use in gradient.uses if _follows_layout(use.operation)}:
        for result in op.results:
            if tensor_of(result).layout:
                set_type(result, with_layout(result, None))
                count += 1 + _reopen_users(result)
    return count


def _follows_layout(op: Operation) -> bool:
    """Returns whether an op's layout should be inferred again when its operand's changes.

    The update phase has counted on the parameter's layout, unless it leaves the sum pending.
    """
    if not isinstance(op, AtenOp) or not tensor_of(op.results[0]).layout:
        return False
    result = layout_of(op.results[0])
    return phase_of(op) != Phase.UPDATE or bool(result.partial and result.dims)
