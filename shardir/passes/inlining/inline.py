"""The pass that leaves each function as one block with no calls, as the other passes need it."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.dialects.blocks.calls import is_block_call
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.module import body_ops, functions_of
from shardir.passes.inlining.branches import flatten_branches, pass_conditions_as_tensors
from shardir.passes.inlining.calls import inline_calls
from shardir.passes.unfolding.stacks import unfold_stacks

_CONTROL_FLOW = frozenset({"func.call", "scf.if", "tensor.extract"})


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replaces each `func.call` by its callee's body, and each `scf.if` by its branches and a choice.

    Each call gets a copy of its own, so one callee serves any layouts, and its random ops draw new
    numbers. A layout in a callee's signature or on a call's result becomes a reshard, and one with
    open dims a constraint. Callees are then erased. Recursion is refused. The calls in the body of a
    `dist.schedule` stay.

    A block function's copy gets the names and the sites of its call, and a `dist.stack` is written
    out. So the program is then flat, as if it had no repeated blocks. With `keep_blocks` those stay.

    Both branches of an `scf.if` join the function, and an `aten.where` takes the results of one.
    """

    name = "inline"

    keep_blocks: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_functions(op, keeps_blocks=self.keep_blocks)
        if not self.keep_blocks:
            unfold_stacks(op)


def inline_functions(module: ModuleOp, *, keeps_blocks: bool = False) -> None:
    """Inlines calls and branches, and leaves stacks as they are.

    With `keeps_blocks`, a program whose only calls are of block functions stays as it is.
    """
    ops = (op for op in body_ops(module) if not (keeps_blocks and is_block_call(op)))
    if is_localized(module) or not has_control_flow(ops):
        return
    inline_calls(module)
    for function in functions_of(module).values():
        pass_conditions_as_tensors(function)
        flatten_branches(function)


def has_control_flow(ops: Iterable[Operation]) -> bool:
    return not _CONTROL_FLOW.isdisjoint([op.name for op in ops])
