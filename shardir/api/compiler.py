"""Taking a program through the passes that it still needs, the same on every rank."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.dist.layout import Layout
from shardir.dialects.module import body_ops, set_setting, setting, states_of
from shardir.dialects.text.parser import parse_module
from shardir.dialects.text.printer import print_module
from shardir.errors import ShardirError
from shardir.passes.manager import PassManager
from shardir.passes.planning.plan import Plan
from shardir.passes.registry import PIPELINE
from shardir.runtime import pinning
from shardir.runtime.distributed.agreement import fingerprint, require_same_program, together
from shardir.runtime.distributed.world import World
from shardir.runtime.progress import Progress
from shardir.runtime.state.sharded import listed

_CHOSEN = ("zero", "stages")
"""Settings that the passes may choose, and that decide where state lies."""


class Compiled(NamedTuple):
    module: ModuleOp
    planned: dict[str, Layout]
    """The states' layouts after `propagate`, before ZeRO and stages changed them."""


def compile_first(module: ModuleOp, world: World) -> Compiled:
    """Rewrites `module` in place."""
    return _run_passes(module, world, {})


def compile_later(module: ModuleOp, world: World, first: Compiled, buffers: Collection[str]) -> Collection[str]:
    """Rewrites `module` to use the first program's states just as they lie, and returns the names of those.

    Constants are each program's own, unless they are among the model's `buffers`.
    """
    own = {name for name, state in states_of(module).items() if state.role == "constant"}
    own -= {name for name in states_of(first.module) if name in buffers}
    if unknown := pinning.misfits(module, first.module, [name for name in states_of(module) if name not in own]):
        raise ShardirError(
            f"this batch needs the state {listed(unknown)}, which the step's first batch did not, or not in that shape "
            "and dtype; compile with a batch that uses every parameter, and leave the model as it was"
        )
    for name in _CHOSEN:
        if (value := setting(first.module, name)) is not None and (name != "zero" or setting(module, "training")):
            set_setting(module, name, value)
    final = {name: layout for name, layout in pinning.layouts_of(first.module).items() if name not in own}
    pinning.pin(module, {name: layout for name, layout in first.planned.items() if name in final})
    pinning.take_as_given(module, final)
    _run_passes(module, world, final)
    pinning.skip_startup(module, final)
    return final


def _run_passes(module: ModuleOp, world: World, final: dict[str, Layout]) -> Compiled:
    planned: dict[str, Layout] = {}

    def run(passes: Sequence[type[ModulePass]]) -> None:
        for pass_ in passes:
            progress.doing = f"compiling: {pass_.name}, pass {PIPELINE.index(pass_) + 1} of {len(PIPELINE)}"
            if final and pass_.name == "insert-reshards":
                pinning.pin(module, final)
                pinning.take_as_given(module, final)
            PassManager([pass_]).run(module)
            if pass_.name == "propagate":
                planned.update(pinning.layouts_of(module))

    def require_agreement() -> None:
        if not world.simulated:
            require_same_program(world.all_gather_object(fingerprint(module)))

    if not world.simulated:
        _take_recorded_rng(module, world)
    searched = PIPELINE.index(Plan) + 1
    with Progress("compiling") as progress:
        require_agreement()  # also before planning, since taking rank 0's plan would hide a difference
        together(world.all_gather_object, lambda: run(PIPELINE[:searched]))
        _take_unfinished_plan(module, world)
        together(world.all_gather_object, lambda: run(PIPELINE[searched:]))
        require_agreement()
    return Compiled(module, planned)


def _take_unfinished_plan(module: ModuleOp, world: World) -> None:
    """How far a solver gets within its time limit differs between ranks, so all carry on from rank 0's program."""
    if world.simulated or not any(world.all_gather_object(setting(module, "plan_note"))):
        return
    first = parse_module(world.all_gather_object(print_module(module) if 0 in world.ranks else "")[0], "<rank 0>")
    module.detach_region(module.body)
    module.add_region(first.detach_region(first.body))
    module.attributes = first.attributes


def _take_recorded_rng(module: ModuleOp, world: World) -> None:
    """Lazy weights come from rank 0's generator, as real ones come from its tensors, however the ranks were seeded."""
    draws = [op for op in body_ops(module) if "rng_state" in op.attributes]
    states = world.all_gather_object([op.attributes["rng_state"] for op in draws if 0 in world.ranks])[0]
    for op, state in zip(draws, states, strict=False):
        op.attributes["rng_state"] = state
