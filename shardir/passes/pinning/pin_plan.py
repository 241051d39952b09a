"""The pass that recovers the first program's plan from the layouts of the state that it made."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.passes.pinning.pins import read_pins, set_layouts
from shardir.passes.sharding.zero import before_zero, parameter_zero_axes


@dataclass(frozen=True)
class PinPlan(ModulePass):
    """Gives existing parameters and buffers their planned layouts, so that `plan` keeps them.

    Runs before `plan`, with the same `layouts` as `pin-state`. The planned layout is the pinned one
    without its pipeline stage and its ZeRO split, which must not reach the activations. Optimizer
    state is left to follow its parameter.
    """

    name = "pin-plan"

    layouts: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        split_by_zero = parameter_zero_axes(op)
        planned = {
            state: _as_planned(layout, split_by_zero.get(state.symbol, ()))
            for state, layout in read_pins(op, self.layouts).items()
            if state.of is None  # optimizer state is `of` a parameter
        }
        set_layouts(op, planned)


def _as_planned(layout: Layout, split_by_zero: Axes) -> Layout:
    return before_zero(layout.without_stage(), split_by_zero)
