"""The planner's outer loop: over ZeRO stages, their groups and microbatch counts, under one limit.

Each candidate is compiled once, as it is. A quick model then predicts what tiles and recomputation
would cost to make it fit. Only the most promising candidates are really fitted.
"""

from collections.abc import Iterator
from functools import partial

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.convention import convention_of
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import mesh_of, steps_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import upper_bound
from shardir.options.kinds import AUTO
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.planning.bounds import StateFootprint
from shardir.passes.planning.search import PlanSearch
from shardir.passes.planning.trials import Trial, TrialOptions
from shardir.passes.training.group_zero import group_sizes
from shardir.support.errors import ShardirError

MOST_FITTED = 3
"""How many candidates are fitted once one is known to fit, or once none is expected to."""


def best_trial(search: PlanSearch) -> Trial:
    """Returns the fastest candidate that fits, or else the smallest.

    Of equally fast ones, that with the lowest ZeRO stage wins.
    """
    module = search.module
    stages = _zero_stages(module)
    tried: list[Trial] = []
    found: list[Trial] = []
    for zero in stages:
        # The last stage needs the least memory, so it is the one to turn to in a hurry.
        if zero != stages[-1] and tried and search.effort.must_hurry():
            continue
        options = TrialOptions(zero, _first_microbatches(module))
        found = search.trials(options, is_last_stage=zero == stages[-1])
        if options_of(module).microbatches == AUTO:
            fastest = min(found, key=lambda trial: trial.plain_seconds)
            for start in dict.fromkeys([search.best_of(found), fastest]):
                found += _with_more_microbatches(search, start)
        tried += found
        if search.best_of(tried).plain_bytes <= search.room:
            break  # it needs no saving, and a higher stage only sends more
    # The highest stage so far leaves the most room for the groups' copies.
    for start in dict.fromkeys([search.best_of(tried), search.best_of(found)]):
        tried += _with_zero_in_a_node(search, start)
    search.effort.require_chance(min(trial.seconds for trial in tried))
    return _best_fitted(search, tried)


def most_rows(module: ModuleOp) -> int:
    """Returns the most examples that a rank has of an input."""
    mesh = mesh_of(module)
    first_rank = mesh.coords(mesh.ranks[0])
    arguments = (argument for step in steps_of(module) for argument in step.args)
    inputs = map(tensor_of, filter(is_tensor, arguments))
    shapes = (layout.local_shape(first_rank) if layout else shape for shape, _, layout in inputs)
    return max((upper_bound(shape[0]) for shape in shapes if shape), default=1)


def _zero_stages(module: ModuleOp) -> list[int]:
    """Returns the stages to try, without those at which the state alone is too large."""
    options = options_of(module)
    if not _chooses_zero(module):
        return [options.zero or 0]
    # Stage 2 is stage 1, unless gradients add up over microbatches or over calls.
    accumulates = options.microbatches not in (None, 1) or convention_of(module).unreduced
    lower = (0, 1, 2) if accumulates else (0, 1)
    least_bytes = partial(StateFootprint(module).least_bytes, mesh_of(module))
    return [*(zero for zero in lower if least_bytes(zero) <= room_of(module)), 3]


def _chooses_zero(module: ModuleOp) -> bool:
    options = options_of(module)
    has_data_ranks = mesh_of(module).size_for(AxisRole.ZERO) > 1
    return options.zero is None and options.memory_limit is not None and has_data_ranks


def _first_microbatches(module: ModuleOp) -> int | None:
    """Returns the user's count, or for `auto` the fewest that keep every stage busy."""
    given = options_of(module).microbatches
    return mesh_of(module).size_for(AxisRole.PIPELINE) if isinstance(given, str) else given


def _with_more_microbatches(search: PlanSearch, trial: Trial) -> Iterator[Trial]:
    """Yields trials with ever twice as many microbatches, while that helps and the rows last."""
    room = search.room
    rows = most_rows(search.module)
    # Without stages there is no bubble to shrink, so more microbatches can only save memory.
    while trial.microbatches < rows and (search.stages > 1 or trial.plain_bytes > room):
        if trial.bytes <= room and search.effort.must_hurry():
            return
        options = trial.options._replace(microbatches=min(2 * trial.microbatches, rows))
        try:
            doubled = search.try_plan(trial.proposal, options)
        except ShardirError:
            return  # so many microbatches would change the answer
        # The first split adds the accumulated gradients, so a trial that does not fit yet goes on
        # even if it got worse.
        is_worse = trial.bytes <= room and doubled.score(room) > trial.score(room)
        if is_worse or doubled.microbatches == trial.microbatches:
            return
        trial = doubled
        yield trial


def _with_zero_in_a_node(search: PlanSearch, trial: Trial) -> list[Trial]:
    """Returns a trial of the same plan with ZeRO within each node, if its ranks span several."""
    mesh = trial.proposal.mesh
    node_size = cluster_of(search.module).node_size
    ranks = mesh.group(mesh.axes_for(AxisRole.ZERO), mesh.ranks[0])
    first_node = ranks[0] // node_size
    group = len([rank for rank in ranks if rank // node_size == first_node])
    is_possible = 1 < group < len(ranks) and group in group_sizes(mesh)
    is_open = _chooses_zero(search.module) and not options_of(search.module).zero_group
    if not (is_possible and is_open and trial.options.zero) or search.effort.must_hurry():
        return []
    return [search.try_plan(trial.proposal, trial.options._replace(zero_group=group))]


def _best_fitted(search: PlanSearch, tried: list[Trial]) -> Trial:
    """Fits candidates in their predicted order, until none promises more than the best so far."""
    room = search.room
    first, *others = sorted(dict.fromkeys(tried), key=lambda trial: trial.score(room))
    best = first.fitted(search.pipeline)
    attempts_left = MOST_FITTED - 1
    for trial in others:
        if best.bytes <= room and best.score(room) <= trial.score(room):
            break
        if best.bytes <= room and search.effort.must_hurry():
            break
        is_hope_of_a_first_fit = best.bytes > room and trial.bytes <= room
        if not is_hope_of_a_first_fit:
            if not attempts_left:
                break
            attempts_left -= 1
        best = search.best_of([best, trial.fitted(search.pipeline)])
    return best
