"""The one place that compiles: it takes a program through the passes, the same on every rank."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.comm.agreement import gather, require_same_program, together
from shardir.comm.flat_ir import flattened, rebuilt
from shardir.comm.op_order import order_free_fingerprint
from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.dialects.fingerprint import fingerprint
from shardir.dialects.module import body_ops
from shardir.dialects.pending import pending_passes, set_pending_passes
from shardir.dialects.settings import options_of, update_options
from shardir.passes.finishing import is_lowered, part_to_run_as_written
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE, with_pins
from shardir.passes.pipeline import Pipeline
from shardir.passes.searching.decisions import Decision, remembering
from shardir.passes.skipping.skip_rows import can_skip_rows
from shardir.passes.spec import name_of
from shardir.support.collector import no_collection
from shardir.support.progress import Progress

T = TypeVar("T")

_SEARCHES = ("plan", "fit-memory")


def compile_program(
    module: ModuleOp,
    world: World,
    pinned: Mapping[str, Layout] | None = None,
    pipeline: Pipeline = PIPELINE,
) -> ModuleOp | None:
    """Runs the passes that `module` still needs, in place. Raises unless all ranks get one program.

    If the program may have a packed form, this returns a copy from right after `plan`, which that
    can be made from.

    `pinned` has the layouts of the states that earlier programs have made. The program uses those
    as they lie, and its @startup makes only the others. It must have the mesh and the ZeRO stage
    that the first program ended with.
    """
    if world.device.type == "cpu" and options_of(module).chooses_offload and not is_lowered(module):
        update_options(module, offload=())  # a CPU's memory is the host's
    pipeline = _still_needed(pipeline, module, pinned or {})
    numbers = count(1)
    total = len(list(pipeline)) + len(pending_passes(module))

    def show(pass_: ModulePass, _: ModuleOp) -> None:
        progress.doing = f"compiling: {name_of(pass_)}, pass {next(numbers)} of {total}"

    def apply(part: Pipeline) -> None:
        PassManager(part).run(module, before=show)

    def run(part: Pipeline) -> None:
        for search in filter(part.has, _SEARCHES):
            on_every_rank(world, partial(apply, part.before(search)))
            as_rank_0_decides(world, partial(apply, part.only(search)))
            part = part.after(search)
        on_every_rank(world, partial(apply, part))

    with Progress("compiling") as progress, remembering():
        take_one_program(module, world)
        if is_planned_here := pipeline.has("plan"):
            run(pipeline.through("plan"))
            pipeline = pipeline.after("plan")
        with no_collection():
            planned = module.clone() if is_planned_here and can_skip_rows(module) else None
        run(pipeline)
        _require_agreement(module, world)
    return planned


def on_every_rank(world: World, work: Callable[[], T]) -> T:
    """Returns this rank's result of `work`. If that fails on any rank, all raise. Collective."""
    result, _ = together(world.all_gather_object, work)
    return result


def as_rank_0_decides(world: World, work: Callable[[], T]) -> T:
    """Returns this rank's result of `work`, in which only rank 0 searches. Collective.

    The others wait, and then do the work with rank 0's decisions. So all get the same result,
    whatever their clocks and their caches say.
    """
    if world.runs_all_ranks:
        return work()
    results: list[T] = []
    with remembering() as known:

        def lead() -> dict[str, Decision]:
            if 0 not in world.ranks:
                return {}
            results.append(work())
            return known

        with world.patiently():
            known |= gather(world.all_gather_object, lead)[0]
            return on_every_rank(world, lambda: results[0] if results else work())


def _still_needed(pipeline: Pipeline, module: ModuleOp, pinned: Mapping[str, Layout]) -> Pipeline:
    if is_lowered(module):
        return part_to_run_as_written(pipeline, module)
    return with_pins(pipeline, pinned)


def _require_agreement(module: ModuleOp, world: World) -> None:
    if not world.runs_all_ranks:
        require_same_program(world.all_gather_object(fingerprint(module)))


def take_one_program(module: ModuleOp, world: World) -> None:
    """Gives all ranks rank 0's program if only the order of ops differs. Raises if more does."""
    _take_rank_0s_draws(module, world)
    if not world.runs_all_ranks and len(set(world.all_gather_object(fingerprint(module)))) > 1:
        digests = gather(world.all_gather_object, lambda: order_free_fingerprint(module))
        require_same_program(digests)
        _take_rank_0s_program(module, world)


def _take_rank_0s_program(module: ModuleOp, world: World) -> None:
    passes = pending_passes(module)
    set_pending_passes(module, ())  # they may not pickle, and each rank has its own
    first = rebuilt(world.all_gather_object(flattened(module) if 0 in world.ranks else ())[0])
    module.detach_region(module.body)
    module.add_region(first.detach_region(0))
    module.attributes = first.attributes
    set_pending_passes(module, passes)


def _take_rank_0s_draws(module: ModuleOp, world: World) -> None:
    """Has lazy weights come from rank 0's generator, as real ones come from its tensors."""
    if world.runs_all_ranks:
        return
    draws = [op for op in body_ops(module) if "rng_state" in op.attributes]
    own_states = [op.attributes["rng_state"] for op in draws] if 0 in world.ranks else []
    states = world.all_gather_object(own_states)[0]
    # Ranks with other counts of draws have other programs, which `take_one_program` refuses.
    for op, state in zip(draws, states, strict=False):
        op.attributes["rng_state"] = state
