"""The planner's outermost choice under a memory limit: which state rests on the host."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.module import mesh_of
from shardir.dialects.offload import OFFLOAD_LEVELS
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.planning.bounds import StateFootprint
from shardir.passes.planning.choosing import best_trial
from shardir.passes.planning.search import PlanSearch
from shardir.passes.planning.trials import Trial
from shardir.passes.searching.effort import Outrun


def best_with_offload(
    module: ModuleOp, search_on: Callable[[ModuleOp], PlanSearch]
) -> tuple[PlanSearch, Trial]:
    """Returns the fastest candidate that fits, or else the smallest, with the search that found it.

    That search's module records what is offloaded.
    """
    if not options_of(module).chooses_offload or record_of(module).offloaded is not None:
        search = search_on(module)
        return search, best_trial(search)
    room = room_of(module)
    found: list[tuple[PlanSearch, Trial]] = []
    whole = _least_bytes(module)
    for kinds in OFFLOAD_LEVELS:
        copy = module.clone() if kinds else module
        update_record(copy, offloaded=kinds or None)
        least = _least_bytes(copy)
        if least > room and kinds != OFFLOAD_LEVELS[-1]:
            continue
        # What leaves the device crosses the link at least once in a step, with no work beside it.
        copying = cluster_of(module).host_seconds(whole - least)
        fits = [(search, trial) for search, trial in found if trial.bytes <= room]
        if fits and (_cannot_gain(fits[-1][1], copying) or fits[-1][0].effort.must_hurry()):
            break
        search = search_on(copy)
        try:
            found.append((search, best_trial(search)))
        except Outrun:  # this level loses to another mesh, which an earlier one may still beat
            if not fits:
                raise
            break
    return min(found, key=lambda pair: pair[1].score(room))


def _least_bytes(module: ModuleOp) -> float:
    zero = options_of(module).zero
    return StateFootprint(module).least_bytes(mesh_of(module), 3 if zero is None else zero)


def _cannot_gain(trial: Trial, copying: float) -> bool:
    """Returns whether the copies take longer than all the savings that they could spare."""
    return trial.seconds - trial.plain_seconds <= copying
