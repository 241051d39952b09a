"""Where the forward ops are cut into stages."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import StateOp
from shardir.errors import ShardirError, did_you_mean


class Cut(NamedTuple):
    """A stage begins with the forward op at `start`, in `module`."""

    start: int
    module: str


def ancestors(module: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(itertools.accumulate(module.split("."), "{}.{}".format)) if module else []


def named_cuts(forward: Sequence[Operation], names: Sequence[str]) -> list[Cut]:
    starts: dict[str, int] = {}
    for index, op in enumerate(forward):
        for module in ancestors(origin_of(op).module):
            starts.setdefault(module, index)
    for name in names:
        if name not in starts:
            raise ShardirError(
                f"stages names {name!r}, which is no module that the step runs{did_you_mean(name, starts)}"
            )
    for before, after in itertools.pairwise(names):
        if starts[after] <= starts[before]:
            raise ShardirError(
                f"the stages are out of order: {after!r} does not begin after {before!r}; "
                "list them as the model runs them"
            )
    return [Cut(starts[name], name) for name in names]


class _WeightUse(NamedTuple):
    """A forward op that reads parameters."""

    parameters: Sequence[StateOp]
    cut: Cut
    """Where a stage could begin: at the outermost module that was entered since the last use, or else at the op."""
    begins_module: bool


def _weight_uses(forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]]) -> Iterator[_WeightUse]:
    entered_at: dict[str, int] = {}
    last_use = -1
    for index, op in enumerate(forward):
        entered_at = {module: entered_at.get(module, index) for module in ancestors(origin_of(op).module)}
        if op in weights:
            cut = next((Cut(start, module) for module, start in entered_at.items() if start > last_use), None)
            yield _WeightUse(weights[op], cut or Cut(index, origin_of(op).module), begins_module=cut is not None)
            last_use = index


def possible_cuts(forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]]) -> list[Cut]:
    """The cuts that leave parameters on both sides, and that do not split a repeated block such as `layers.3`."""
    uses = list(_weight_uses(forward, weights))
    return [use.cut for use in uses[1:] if _is_between_blocks(use)]


def _is_between_blocks(use: _WeightUse) -> bool:
    *outer, own = use.cut.module.split(".")
    is_in_block = any(map(str.isdigit, outer))
    if use.begins_module:
        return own.isdigit() or not is_in_block
    # Within a module, only a matrix is worth a cut: a tied head is often applied by the model's own forward.
    has_matrix = any(len(parameter.tensor.shape) > 1 for parameter in use.parameters)
    return has_matrix and not is_in_block and not own.isdigit()


def pinned_cuts(forward: Sequence[Operation], weights: Mapping[Operation, Sequence[StateOp]], ranks: int) -> list[Cut]:
    """The cuts that put each parameter's first use on the rank that already holds it."""
    cuts, seen = list[Cut](), set[StateOp]()
    for use in _weight_uses(forward, weights):
        holders = [_holder(parameter) for parameter in use.parameters if parameter not in seen]
        rank = next((holder for holder in holders if holder is not None), None)
        if rank is not None:
            cuts += [use.cut] * ((rank - len(cuts)) % ranks)  # a rank that is skipped gets an empty stage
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
        return _Partition(max(self.largest, cost), self.sum_of_squares + cost * cost, (*self.starts, start))


def balance(costs: Sequence[float], parts: int) -> list[int]:
    """Where each part but the first begins, so that the largest part's cost is least, and the others are even."""
    sums = list(itertools.accumulate(costs, initial=0.0))
    best = {0: _Partition(0.0, 0.0, ())}  # the best partition of costs[:end] into the parts so far, by end
    for part in range(1, parts + 1):
        last_end = len(costs) - (parts - part)
        best = {
            end: min(
                earlier.with_part(start, sums[end] - sums[start]) for start, earlier in best.items() if start < end
            )
            for end in range(part, last_end + 1)
        }
    return list(best[len(costs)].starts[1:])
