"""Chooses where the forward ops are cut into stages: as named, as pinned, or by cost."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from shardir.dialects.dist.origin import enclosing_modules, origin_of
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.state import StateOp
from shardir.support.errors import ShardirError, did_you_mean


class StageCut(NamedTuple):
    """The beginning of a stage: the forward op at index `start`, which is in `module`."""

    start: int
    module: str


def named_cuts(forward: Sequence[Operation], names: Sequence[str]) -> list[StageCut]:
    """Returns a cut at the first op of each named module, or raises if the names do not fit."""
    starts: dict[str, int] = {}
    for index, op in enumerate(forward):
        for module in enclosing_modules(origin_of(op).module):
            starts.setdefault(module, index)
    for name in names:
        if name not in starts:
            hint = did_you_mean(name, starts)
            raise ShardirError(
                f"stages names {name!r}, which is no module that the step runs{hint}"
            )
    for before, after in itertools.pairwise(names):
        if starts[after] <= starts[before]:
            raise ShardirError(
                f"the stages are out of order: {after!r} does not begin after {before!r}; "
                "list them as the model runs them"
            )
    return [StageCut(starts[name], name) for name in names]


class _WeightUse(NamedTuple):
    """A forward op that reads parameters."""

    parameters: Sequence[StateOp]
    cut: StageCut
    """Where a stage could begin: at the outermost module entered since the last use, or the op."""
    begins_module: bool


def _weight_uses(
    forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]]
) -> Iterator[_WeightUse]:
    """Yields the forward ops that read parameters, each with where a stage could begin."""
    entered_at: dict[str, int] = {}  # the modules that are running, outermost first
    last_use = -1
    for index, op in enumerate(forward):
        own = origin_of(op).module
        entered_at = {module: entered_at.get(module, index) for module in enclosing_modules(own)}
        if op not in weights:
            continue
        entries = (StageCut(start, module) for module, start in entered_at.items())
        cut = next((entry for entry in entries if entry.start > last_use), None)
        yield _WeightUse(weights[op], cut or StageCut(index, own), begins_module=cut is not None)
        last_use = index


def possible_cuts(
    forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]]
) -> list[StageCut]:
    """Returns the cuts among which stages are balanced.

    They leave parameters on both sides, and split no repeated block such as `layers.3` and no layer
    of experts. `weights` has the parameters that each op reads.
    """
    uses = list(_weight_uses(forward, weights))
    routed = _while_rows_are_routed(forward)
    return [use.cut for use in uses[1:] if _is_between_blocks(use) and use.cut.start not in routed]


def _while_rows_are_routed(forward: Sequence[Operation]) -> set[int]:
    """Returns the indices at which a cut would part rows that are sorted by expert from a reader.

    Such rows cannot be sent to another stage, since their number is known only at run time.
    """
    position: dict[object, int] = {op: index for index, op in enumerate(forward)}
    indices = set[int]()
    for index, op in enumerate(forward):
        for operand in filter(is_ragged, op.operands):
            indices.update(range(position[operand.owner] + 1, index + 1))
    return indices


def _is_between_blocks(use: _WeightUse) -> bool:
    *outer, own = use.cut.module.split(".")
    is_in_block = any(map(str.isdigit, outer))
    if use.begins_module:
        return own.isdigit() or not is_in_block
    # Within a module, only a matrix is worth a cut: a tied head is often applied by the model's
    # own forward.
    has_matrix = any(len(parameter.tensor.shape) > 1 for parameter in use.parameters)
    return has_matrix and not is_in_block and not own.isdigit()


def pinned_cuts(
    forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]], ranks: int
) -> list[StageCut]:
    """Returns the cuts that put each parameter's first use on the rank that already holds it."""
    cuts = list[StageCut]()
    seen = set[StateOp]()
    for use in _weight_uses(forward, weights):
        holders = [_holder(parameter) for parameter in use.parameters if parameter not in seen]
        rank = next((holder for holder in holders if holder is not None), None)
        if rank is not None:
            # A rank that is skipped gets an empty stage.
            ranks_ahead = (rank - len(cuts)) % ranks
            cuts += [use.cut] * ranks_ahead
        seen.update(use.parameters)
    return cuts


def _holder(parameter: StateOp) -> int | None:
    layout = parameter.tensor.layout
    return layout.pipeline_rank if layout else None


class _Partition(NamedTuple):
    """Consecutive parts. The order of the fields makes the smaller partition the better one."""

    largest: float
    sum_of_squares: float
    starts: tuple[int, ...]

    def with_part(self, start: int, cost: float) -> "_Partition":
        return _Partition(
            max(self.largest, cost), self.sum_of_squares + cost * cost, (*self.starts, start)
        )


def balance(costs: Sequence[float], parts: int) -> list[int]:
    """Splits `costs` into consecutive parts, and returns where each but the first begins.

    The largest part is as small as it can be, and the others are even.
    """
    sums = list(itertools.accumulate(costs, initial=0.0))
    # For each `end`, the best partition of costs[:end] into the number of parts so far.
    best = {0: _Partition(0.0, 0.0, ())}
    for part in range(1, parts + 1):
        last_end = len(costs) - (parts - part)
        best = {
            end: min(
                earlier.with_part(start, sums[end] - sums[start])
                for start, earlier in best.items()
                if start < end
            )
            for end in range(part, last_end + 1)
        }
    return list(best[len(costs)].starts[1:])
