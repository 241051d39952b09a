"""The pass for a loop that accumulates gradients before it reduces them, as under `no_sync`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.blocks.stacks import CollectOp
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of, set_type
from shardir.dialects.module import functions_of, refresh_signature, return_of
from shardir.dialects.settings import options_of
from shardir.passes.dead_code import erase_dead_ops


@dataclass(frozen=True)
class KeepUnreduced(ModulePass):
    """Returns each parameter's gradient as the partial sum that it was before its last reshard.

    Needs `pipeline`, and does nothing without `shardir.unreduced`. A loop that accumulates over
    several calls then adds up partial sums, and reduces them once. A gradient that needs no
    reduction stays as it is, and from `zero=2` on all do, since a rank has no room for whole ones.
    """

    name = "keep-unreduced"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        convention = convention_of(op)
        has_room = (options_of(op).zero or 0) < 2
        step = functions_of(op).get("step")
        if step is None or not convention.unreduced or not has_room:
            return
        returned = return_of(step).operands
        collects: set[CollectOp] = set()
        for index in convention.gradient_positions(len(returned)):
            if isinstance(collect := returned[index].owner, CollectOp):
                collects.add(collect)
            else:
                returned[index] = _unreduced(returned[index])
        for collect in collects:
            collect.operands[0] = _unreduced(collect.value)
            for result in collect.results:
                set_type(result, collect.value.type)
        erase_dead_ops(step.body.block, only=lambda each: isinstance(each, ReshardOp))
        refresh_signature(step)


def _unreduced(gradient: SSAValue) -> SSAValue:
    """Returns the partial sum that a gradient is a reshard of, or else the gradient."""
    reshard = gradient.owner
    if isinstance(reshard, ReshardOp) and layout_of(reshard.input).partial:
        return reshard.input
    return gradient
