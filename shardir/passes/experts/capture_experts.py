"""The `capture-experts` pass, which finds a model's experts and gives them ops of their own."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import mesh_of, steps_of
from shardir.passes.canonicalize import Canonicalize
from shardir.passes.experts.batched import capture_batched
from shardir.passes.experts.grouped import capture_sorted
from shardir.passes.experts.sorting import is_ascending_sort
from shardir.passes.experts.stacks import fold_bias


@dataclass(frozen=True)
class CaptureExperts(ModulePass):
    """Replaces a sort of the batch's tokens by expert, and the `_grouped_mm` calls on them, by
    `aten.expert_*` ops.

    Runs after `canonicalize`, on ops without layouts. A sort needs the whole batch, but the new ops
    treat each token on its own, so they split like any other layer. Nothing depends on names: the
    sort goes only where the rules prove that its order is immaterial, whatever the router and the
    activation are, and anything else stays as it is.

    On a mesh with `ep`, a `bmm` with each row's matrix, picked by `weights[ids]`, becomes the same
    ops.
    """

    name = "capture-experts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            block = function.body.block
            for sort in list(filter(is_ascending_sort, _ops_named(block, "aten.sort"))):
                is_erased = sort.parent is None
                if not is_erased and tensor_of(sort.operands[0]).dtype in ("i32", "i64"):
                    capture_sorted(sort)
            # Without `ep` the batched form splits by batch as it is, and other layers have it too.
            if mesh_of(op).size_for(AxisRole.EXPERT) > 1 and capture_batched(block):
                Canonicalize().apply(ctx, op)
            for product in _ops_named(block, "aten.expert_mm"):
                if not tensor_of(product.results[0]).layout:
                    fold_bias(product)


def _ops_named(block: Block, name: str) -> list[AtenOp]:
    return [op for op in block.ops if isinstance(op, AtenOp) and op.name == name]
