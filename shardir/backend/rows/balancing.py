"""Deals examples or documents to the parts, so that all have about the same work."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardir.backend.rows.sets import Array, Rows, Shape, Table

Costs = NDArray[Any]
"""Flops, as floats."""

_WEAK_LINK = 0.25
"""Examples that share less than this part of their work are dealt out separately."""
_MAX_SWAPS = 8


class Work(NamedTuple):
    """The flops of a batch's products: in all, and in the part that has the most."""

    dense: float
    dense_busiest: float
    packed: float
    packed_busiest: float


class Chain(NamedTuple):
    """Units of work in an order in which each can share some with the one before it."""

    costs: Costs
    links: Costs
    """What each unit saves if the one before it is in the same part."""

    def loads(self, part: Table, parts: int) -> Costs:
        """Returns the work of each part, given that of each unit."""
        is_linked = np.concatenate([[False], part[1:] == part[:-1]])
        return np.bincount(part, self.costs - self.links * is_linked, parts)


def balance(
    shape: Shape,
    *operands: Array,
    parts: int,
    costs: Sequence[float],
    pair_costs: Sequence[float],
    other_cost: float,
    shared: Sequence[bool],
    unit: str,
    moves: str,
) -> tuple[Table, Costs]:
    """Returns the part of each example or row, and the `Work`.

    The operands are a set for each of the `costs`, and then any table of documents or prefixes.
    """
    sets: list[Rows] = list(operands[: len(costs)])
    table: Table | None = operands[-1] if len(operands) > len(costs) else None
    starts = np.maximum(table, 0) if table is not None and unit == "document" else None
    by_row = [_row_costs(*each, starts) for each in zip(sets, costs, pair_costs, strict=True)]
    if starts is None:
        chain, units = _examples(by_row, shared, table)
    else:
        chain, units = _documents(by_row, starts)

    examples = shape[0]
    per_part = -(-examples // parts)
    part = np.empty(len(chain.costs), np.int64)
    part[units] = np.arange(examples)[:, None] // per_part
    if moves != "never":
        dealt = _dealt(chain, parts)
        fits = moves == "freely" or _fits(dealt[units], sets, parts, per_part)
        if fits and chain.loads(dealt, parts).max() < chain.loads(part, parts).max():
            part = dealt

    loads = chain.loads(part, parts) + other_cost / parts
    example = sum(_dense_cost(*each, starts) for each in zip(sets, costs, pair_costs, strict=True))
    dense = example * examples + other_cost, example * per_part + other_cost / parts
    return part[units[:, : shape[1]]], np.array(Work(*dense, loads.sum(), loads.max()))


def _row_costs(rows: Rows, cost: float, pair_cost: float, starts: Table | None) -> Costs:
    if not pair_cost:
        return rows * float(cost)
    keys = rows.cumsum(1)
    if starts is not None:
        keys -= np.take_along_axis(keys - rows, starts, 1)
    return rows * (cost + keys * float(pair_cost))


def _dense_cost(rows: Rows, cost: float, pair_cost: float, starts: Table | None) -> float:
    """Returns the mean work of a whole example, without its last row.

    A causal model never needs that row, but to pack a full batch for its sake would not pay.
    """
    length = max(rows.shape[1] - 1, 1)
    keys = (length + 1) / 2 - (0 if starts is None else starts[:, :length].mean())
    return length * (cost + pair_cost * keys)


def _examples(
    by_row: Sequence[Costs], shared: Sequence[bool], prefixes: Table | None
) -> tuple[Chain, Table]:
    """Returns the chain of the examples, and each example's place in it."""
    totals = np.sum([costs.sum(1) for costs in by_row], 0)
    links = np.zeros(len(totals))
    if prefixes is None:
        return Chain(totals, links), np.arange(len(totals))[:, None]
    order = np.argsort(prefixes[:, -1], kind="stable")
    is_common = prefixes[order[1:]] == prefixes[order[:-1]]
    if is_common.any():
        for costs in (costs for costs, is_shared in zip(by_row, shared, strict=True) if is_shared):
            links[1:] += (np.minimum(costs[order[1:]], costs[order[:-1]]) * is_common).sum(1)
    return Chain(totals[order], links), np.argsort(order)[:, None]


def _documents(by_row: Sequence[Costs], starts: Table) -> tuple[Chain, Table]:
    """Returns the chain of the documents, and each row's document."""
    is_start = starts == np.arange(starts.shape[1])
    units = is_start.cumsum().reshape(starts.shape) - 1
    totals = np.bincount(units.ravel(), np.sum(by_row, 0).ravel())
    return Chain(totals, np.zeros(len(totals))), units


def _fits(part: Table, sets: Sequence[Rows], parts: int, examples: int) -> bool:
    """Returns whether no part has more rows than that many whole examples."""
    if part.shape[1] == 1:
        return np.bincount(part[:, 0], minlength=parts).max() <= examples
    return np.bincount(part.ravel(), minlength=parts).max() <= examples * sets[0].shape[1]


def _dealt(chain: Chain, parts: int) -> Table:
    """Returns a part for each unit.

    The largest run of linked units goes to the emptiest part. A run that would overfill that is
    cut, if its prefix costs less to compute twice than the other parts would wait.
    """
    before = np.concatenate([[0], np.cumsum(chain.costs - chain.links)]).tolist()
    links = chain.links.tolist()

    def cost(start: int, stop: int) -> float:
        return before[stop] - before[start] + links[start]

    starts = np.flatnonzero(chain.links <= _WEAK_LINK * chain.costs).tolist()
    pending = [(-cost(*run), *run) for run in zip(starts, [*starts[1:], len(links)], strict=True)]
    heapq.heapify(pending)
    target = -sum(run[0] for run in pending) / parts
    loads = [(0.0, index) for index in range(parts)]
    dealt: list[tuple[int, int, int]] = []
    while pending:
        _, start, stop = heapq.heappop(pending)
        load, index = loads[0]
        if load + cost(start, stop) > target and stop - start > 1:
            cuts = range(start + 1, stop)
            finishes = (max(load + cost(start, at), target + links[at] / parts) for at in cuts)
            finish, at = min(zip(finishes, cuts, strict=True))
            if finish < load + cost(start, stop):
                heapq.heappush(pending, (-cost(at, stop), at, stop))
                target += links[at] / parts
                stop = at
        heapq.heapreplace(loads, (load + cost(start, stop), index))
        dealt.append((start, stop, index))
    dealt.sort()
    run_parts = np.array([index for *_, index in dealt])
    _swap(run_parts, np.array([cost(start, stop) for start, stop, _ in dealt]), parts)
    return np.repeat(run_parts, [stop - start for start, stop, _ in dealt])


def _swap(part: Table, costs: Costs, parts: int) -> None:
    """Exchanges runs between the fullest part and the emptiest, for as long as that helps."""
    for _ in range(_MAX_SWAPS):
        loads = np.bincount(part, costs, parts)
        fullest = np.flatnonzero(part == loads.argmax())
        emptiest = np.flatnonzero(part == loads.argmin())
        gap = loads.max() - loads.min()
        remaining = np.abs(gap - 2 * (costs[fullest, None] - costs[emptiest]))
        if not remaining.size or remaining.min() >= gap:
            return
        one, other = np.unravel_index(remaining.argmin(), remaining.shape)
        part[fullest[one]] = loads.argmin()
        part[emptiest[other]] = loads.argmax()
