"""The pass that writes out the stacks of small layers, which run faster when they are merged."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.blocks.stacks import StackOp, stacks_of
from shardir.dialects.module import states_of
from shardir.passes.unfolding.stacks import unfold_stacks

LARGE_BYTES = 64 << 20
"""From this size on, a layer fills the buckets of its collectives by itself."""


@dataclass(frozen=True)
class UnfoldStacks(ModulePass):
    """Writes out each stack whose repeats have parameters of under `large_bytes`, by default 64 MiB.

    Runs before `overlap`. Small layers share their buckets and their optimizer's kernels with their
    neighbours, which takes a flat program. A stack of large ones stays folded, so the back end
    lowers its layer once.
    """

    name = "unfold-stacks"

    large_bytes: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        large = LARGE_BYTES if self.large_bytes is None else self.large_bytes
        unfold_stacks(op, [s for s in stacks_of(op).values() if _parameter_bytes(op, s) < large])


def _parameter_bytes(module: ModuleOp, stack: StackOp) -> int:
    """Returns the size of one repeat's parameters, whole."""
    own = (state for name, state in states_of(module).items() if stack.owns(name))
    return sum(
        state.tensor._replace(layout=None).bytes for state in own if state.role == "parameter"
    )
