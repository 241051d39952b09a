"""The pass that leaves each function as one block with no calls, as the other passes need it."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.module import body_ops, functions_of
from shardir.passes.inlining.branches import flatten_branches, pass_conditions_as_tensors
from shardir.passes.inlining.calls import inline_calls

_CONTROL_FLOW = frozenset({"func.call", "scf.if", "tensor.extract"})


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replaces each `func.call` by its callee's body, and each `scf.if` by its branches and a choice.

    Each call gets a copy of its own, so one callee serves any layouts, and its random ops draw new
    numbers. A layout in a callee's signature or on a call's result becomes a reshard, and one with
    open dims a constraint. Callees are then erased. Recursion is refused. The calls in the body of a
    `dist.schedule` stay.

    Both branches of an `scf.if` join the function, and an `aten.where` takes the results of one.
    """

    name = "inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_localized(op) or not has_control_flow(body_ops(op)):
            return
        inline_calls(op)
        for function in functions_of(op).values():
            pass_conditions_as_tensors(function)
            flatten_branches(function)


def has_control_flow(ops: Iterable[Operation]) -> bool:
    return not _CONTROL_FLOW.isdisjoint([op.name for op in ops])
