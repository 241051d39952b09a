"""Taking a program through the passes that it still needs, the same on every rank."""

from collections.abc import Mapping
from itertools import count

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.comm.agreement import fingerprint, gather, require_same_program, together
from shardir.comm.op_order import order_free_fingerprint
from shardir.comm.world import World
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.module import body_ops
from shardir.dialects.text.parser import parse_module
from shardir.dialects.text.printer import print_module
from shardir.passes.finishing import is_lowered, part_to_run_as_written
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE, with_pins
from shardir.passes.pipeline import Pipeline
from shardir.runtime.progress import Progress


def compile_program(
    module: ModuleOp,
    world: World,
    pinned: Mapping[str, Layout] | None = None,
    pipeline: Pipeline = PIPELINE,
) -> None:
    """Rewrites `module` in place.

    `pinned` has the layouts of the states that earlier programs have made. The program uses those as they lie, and
    its @startup makes only the others. It must have the mesh and the ZeRO stage that the first program ended with.
    """
    pipeline = _still_needed(pipeline, module, pinned or {})
    numbers = count(1)
    total = len(list(pipeline))

    def show(pass_: ModulePass, _: ModuleOp) -> None:
        progress.doing = f"compiling: {pass_.name}, pass {next(numbers)} of {total}"

    def run(part: Pipeline) -> None:
        together(world.all_gather_object, lambda: PassManager(part).run(module, before=show))

    if not world.simulated:
        take_recorded_rng(module, world)
    with Progress("compiling") as progress:
        _agree_on_order(
            module, world
        )  # before planning, since taking rank 0's plan would hide a difference
        if pipeline.has("plan"):
            run(pipeline.through("plan"))
            pipeline = pipeline.after("plan")
        _take_unfinished_plan(module, world)
        run(pipeline)
        _require_agreement(module, world)


def _still_needed(pipeline: Pipeline, module: ModuleOp, pinned: Mapping[str, Layout]) -> Pipeline:
    if is_lowered(module):
        return part_to_run_as_written(pipeline, module)
    return with_pins(pipeline, pinned)


def _require_agreement(module: ModuleOp, world: World) -> None:
    if not world.simulated:
        require_same_program(world.all_gather_object(fingerprint(module)))


def _agree_on_order(module: ModuleOp, world: World) -> None:
    """Ranks whose programs differ only in the order of their ops all take rank 0's. Any other difference raises."""
    if not world.simulated and len(set(world.all_gather_object(fingerprint(module)))) > 1:
        require_same_program(
            gather(world.all_gather_object, lambda: order_free_fingerprint(module))
        )
        _take_rank_0s(module, world)


def _take_unfinished_plan(module: ModuleOp, world: World) -> None:
    """How far a solver gets within its time limit differs between ranks, so all carry on from rank 0's program."""
    if not world.simulated and any(world.all_gather_object(record_of(module).plan_note)):
        _take_rank_0s(module, world)


def _take_rank_0s(module: ModuleOp, world: World) -> None:
    first = parse_module(
        world.all_gather_object(print_module(module) if 0 in world.ranks else "")[0], "<rank 0>"
    )
    module.detach_region(module.body)
    module.add_region(first.detach_region(first.body))
    module.attributes = first.attributes


def take_recorded_rng(module: ModuleOp, world: World) -> None:
    """Lazy weights come from rank 0's generator, as real ones come from its tensors, however the ranks were seeded."""
    draws = [op for op in body_ops(module) if "rng_state" in op.attributes]
    states = world.all_gather_object(
        [op.attributes["rng_state"] for op in draws if 0 in world.ranks]
    )[0]
    for op, state in zip(draws, states, strict=False):
        op.attributes["rng_state"] = state
