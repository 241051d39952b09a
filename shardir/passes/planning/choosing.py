"""Choosing the layouts, the ZeRO stage and its group, and the microbatches together, under one memory limit.

Each candidate is compiled once, as it is. A quick model then predicts what tiles and recomputation would cost to make
it fit. Only the most promising candidates are really fitted.
"""

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import mesh_of, steps_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import upper_bound
from shardir.errors import ShardirError
from shardir.option_kinds import AUTO
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.planning.search import Search, Settings, Trial
from shardir.passes.training.group_zero import group_sizes

MOST_FITTED = 3
"""How many candidates are fitted once one is known to fit, or once none is expected to."""


def choose(search: Search) -> Trial:
    """The fastest that fits, or else the smallest. Of equally fast ones, that with the lowest ZeRO stage."""
    module, tried = search.module, list[Trial]()
    room, stages = room_of(module), _zero_stages(module)
    for zero in stages:
        found = search.trials(Settings(zero, _first_microbatches(module)), last=zero == stages[-1])
        if options_of(module).microbatches == AUTO:
            starts = min(found, key=lambda trial: trial.rank(room)), min(found, key=lambda trial: trial.plain_seconds)
            found += [trial for start in dict.fromkeys(starts) for trial in _more_microbatches(search, start)]
        if zero and len(stages) > 1:
            found += _in_groups(search, min(found, key=lambda trial: trial.rank(room)))
        tried += found
        if min(tried, key=lambda trial: trial.rank(room)).plain_bytes <= room:
            break  # it needs no saving, and a higher stage only sends more
    return _best_fitted(tried, room)


def _zero_stages(module: ModuleOp) -> list[int]:
    options = options_of(module)
    may_rise = options.zero is None and options.memory_limit and mesh_of(module).size_for(AxisRole.ZERO) > 1
    return [0, 1, 2, 3] if may_rise else [options.zero or 0]


def _first_microbatches(module: ModuleOp) -> int | None:
    """A pipeline needs one for each stage to keep them busy."""
    given = options_of(module).microbatches
    return mesh_of(module).size_for(AxisRole.PIPELINE) if isinstance(given, str) else given


def _more_microbatches(search: Search, trial: Trial) -> Iterator[Trial]:
    """Doubles their number for as long as that helps, the rows last, and the answer stays the same."""
    room, has_stages = room_of(search.module), mesh_of(search.module).size_for(AxisRole.PIPELINE) > 1
    while trial.microbatches < most_rows(search.module) and (has_stages or trial.plain_bytes > room):
        count = min(2 * trial.microbatches, most_rows(search.module))
        try:
            doubled = search.try_plan(trial.proposal, trial.settings._replace(microbatches=count))
        except ShardirError:
            return
        # The first split adds the accumulated gradients, so one that does not fit yet goes on even if it got worse.
        if doubled.microbatches == trial.microbatches or (
            trial.bytes <= room and doubled.rank(room) > trial.rank(room)
        ):
            return
        yield (trial := doubled)


def most_rows(module: ModuleOp) -> int:
    """The most examples that a rank has of an input."""
    first_rank = mesh_of(module).coords(mesh_of(module).ranks[0])
    inputs = (tensor_of(arg) for step in steps_of(module) for arg in step.args if is_tensor(arg))
    shapes = (layout.local_shape(first_rank) if layout else shape for shape, _, layout in inputs)
    return max((upper_bound(shape[0]) for shape in shapes if shape), default=1)


def _in_groups(search: Search, trial: Trial) -> list[Trial]:
    """The same with ZeRO inside a node, if its ranks span several."""
    mesh, node_size = trial.proposal.mesh, cluster_of(search.module).node_size
    ranks = mesh.group(mesh.axes_for(AxisRole.ZERO), mesh.ranks[0])
    within = sum(rank // node_size == ranks[0] // node_size for rank in ranks)
    if options_of(search.module).zero_group or within in (1, len(ranks)) or within not in group_sizes(mesh):
        return []
    return [search.try_plan(trial.proposal, trial.settings._replace(zero_group=within))]


def _best_fitted(tried: list[Trial], room: int) -> Trial:
    """Fits candidates in the predicted order, until none that is left promises more than the best so far."""
    fitted, spare = list[Trial](), MOST_FITTED
    for trial in sorted(dict.fromkeys(tried), key=lambda trial: trial.rank(room)):
        best = min(fitted, key=lambda each: each.rank(room), default=None)
        if best and (best.bytes <= room or trial.bytes > room):
            spare -= 1
            if not spare or (best.bytes <= room and best.rank(room) <= trial.rank(room)):
                break
        fitted.append(trial.fitted(room))
    return min(fitted, key=lambda trial: trial.rank(room))
