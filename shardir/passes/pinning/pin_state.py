"""The pass that makes existing state keep its layout, and stops `@startup` making it again."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from shardir.dialects.builder import Builder, erase
from shardir.dialects.compile_stage import CompileStage, compile_stage
from shardir.dialects.dist.state import GivenOp, PersistOp, StateOp
from shardir.dialects.module import STARTUP, functions_of, states_of
from shardir.passes.dead_code import erase_superseded
from shardir.passes.pinning.pins import are_alike_in_stacks, read_pins, set_layouts
from shardir.passes.training.dtypes import cast_to
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class PinState(ModulePass):
    """Fixes the layouts of the states that exist already, and takes them out of `@startup`.

    Runs between `master-weights` and `stages`. Each of `layouts` reads `name=[dp, _]` or `name=[dp,
    _] on [pp = 1]`, and one for a state that the program lacks is ignored. The states are marked
    `pinned`, and no later pass moves them. `@startup` then makes only the new states, and a new
    master weight starts from `dist.given` of its pinned parameter, in that parameter's layout.
    """

    name = "pin-state"

    layouts: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if compile_stage(op) >= CompileStage.PLACED:
            raise ShardirError(
                "the program is compiled already, so its state cannot be pinned; "
                "use the exported one"
            )
        if not are_alike_in_stacks(op, self.layouts):
            unfold_stacks(op)
        layouts = read_pins(op, self.layouts)
        set_layouts(op, layouts)
        for state in layouts:
            state.pin()
        if startup := functions_of(op).get(STARTUP):
            _make_only_new_state(startup, states_of(op))


def _make_only_new_state(startup: FuncOp, states: dict[str, StateOp]) -> None:
    for persist in [op for op in startup.body.block.ops if isinstance(op, PersistOp)]:
        state = states[persist.symbol]
        parameter = states.get(state.of or "")
        if state.is_pinned:
            erase(persist)
        elif state.role == "master" and parameter and parameter.is_pinned:
            _start_from(parameter, persist)
    erase_superseded(startup.body.block.ops)


def _start_from(parameter: StateOp, persist: PersistOp) -> None:
    """Starts a new master weight from its parameter's present value, which may be trained."""
    builder = Builder(persist)
    given = builder.insert(GivenOp.of(parameter.symbol, parameter.type))
    persist.operands[0] = cast_to(builder, given.results[0], "f32")
