"""The pass that lists the states of every layer, which is what the runtime needs to know."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.compile_stage import record_of
from shardir.passes.unfolding.stacks import declare_twins


@dataclass(frozen=True)
class DeclareTwins(ModulePass):
    """Declares the states of each repeat of a stack, with the layouts of those of its first.

    Needs `startup-reshard`, after which no layout changes. The ops still name only the first's.
    """

    name = "declare-twins"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stack in stacks_of(op).values() if record_of(op).placed else ():
            declare_twins(op, stack, range(stack.count))
