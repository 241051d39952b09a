"""Grouping a region's ops into loops.

One loop serves the forward and the backward pass if a tile's gradient needs nothing from the other tiles, as under a
mean of per-row losses. Where something lies between them that tiles cannot run, such as later layers or a function of
a whole sequence, a later loop runs what follows. It computes again the wide values that it needs.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.calls import YieldOp
from shardir.passes.cost.compute import is_product
from shardir.passes.pipelining.placement import uses_shared_generator
from shardir.passes.tiling.regions import Region
from shardir.passes.tiling.rows import Cut, cuts_of


class Loop(NamedTuple):
    ops: dict[Operation, Cut]
    """What a tile runs, in order."""
    outputs: list[OpResult]
    """The narrow results that are read after it."""


def loops_of(region: Region, ops: Sequence[Operation], free: Container[Operation]) -> list[Loop]:
    """`ops` is the block. Those in `free` may join a loop, if they lie between two of the region's."""
    cuts = _with_followers(region, free)
    levels = _levels(ops, cuts, region)
    bodies: dict[int, set[Operation]] = {}
    for op in region.cuts:
        if any(result not in region.wide for result in op.results):
            _add_with_sources(op, bodies.setdefault(levels[op], set()), cuts, levels, region)

    def is_read_later(value: SSAValue, level: int) -> bool:
        users = {use.operation for use in value.uses}
        return any(user not in bodies[level] for user in users) or any(
            not users.isdisjoint(body) for other, body in bodies.items() if other != level
        )

    loops = []
    for level, body in sorted(bodies.items()):
        own = [result for op in ops if op in body and levels[op] == level for result in op.results]
        outputs = [value for value in own if value not in region.wide and is_read_later(value, level)]
        loops.append(Loop({op: cuts[op] for op in ops if op in body}, outputs))
    return loops


def predecessors(ops: Sequence[Operation]) -> Iterator[tuple[Operation, list[Operation]]]:
    """Each op with those that must run before it.

    Random ops that share a generator keep their order, and nothing moves past the point where a call yields.
    """
    last_random, last_yield = list[Operation](), list[Operation]()
    for index, op in enumerate(ops):
        sources = [value.op for value in op.operands if isinstance(value, OpResult)] + last_yield
        if uses_shared_generator(op):
            sources, last_random = sources + last_random, [op]
        if isinstance(op, YieldOp):
            sources, last_yield = list(ops[:index]), [op]
        yield op, sources


def _with_followers(region: Region, free: Container[Operation]) -> dict[Operation, Cut]:
    """The region's ops, and the cheap ones that can go on from their narrow results tile by tile."""
    cuts, pending = dict(region.cuts), list(region.cuts)
    while pending:
        op = pending.pop()
        for result, rows in zip(op.results, cuts[op][len(op.operands) :], strict=True):
            for use in result.uses if rows else ():
                user = use.operation
                if rows and user not in cuts and user in free and not is_product(user):
                    found = cuts_of(user, use.index, rows)
                    if len(found) == 1 and found[0][use.index] == rows:
                        cuts[user] = found[0]
                        pending.append(user)
    return cuts


def _passes_within_tile(op: Operation, position: int, cuts: dict[Operation, Cut]) -> bool:
    """Whether an operand is made with the very rows that `op` reads it by."""
    value = op.operands[position]
    if not isinstance(value, OpResult) or value.op not in cuts:
        return False
    return cuts[op][position] is not None and cuts[op][position] == cuts[value.op][len(value.op.operands) + value.index]


def _levels(ops: Sequence[Operation], cuts: dict[Operation, Cut], region: Region) -> dict[Operation, int]:
    """For each op that depends on the region, how many of its loops must end before the op's own can begin."""
    levels: dict[Operation, int] = {}
    for op, sources in predecessors(ops):
        if op not in cuts:
            found = [levels[source] for source in sources if source in levels]
        else:
            operands = (value for index, value in enumerate(op.operands) if not _passes_within_tile(op, index, cuts))
            whole = {value.owner for value in operands} | {source for source in sources if source not in cuts}
            found = [0] * (op in region.cuts) + [levels[x] + (x in whole) for x in sources if x in levels]
        if found:
            levels[op] = max(found)
    return levels


def _add_with_sources(
    root: Operation, body: set[Operation], cuts: dict[Operation, Cut], levels: dict[Operation, int], region: Region
) -> None:
    """Adds what makes its wide operands, at whatever level, and what makes its narrow ones at its own."""
    pending = [root]
    while pending:
        if (op := pending.pop()) not in body:
            body.add(op)
            pending += [
                value.op
                for position, value in enumerate(op.operands)
                if isinstance(value, OpResult) and _passes_within_tile(op, position, cuts)
                if value in region.wide or levels[value.op] == levels[root]
            ]
