"""Groups a region's ops into loops over the tiles.

One loop serves the forward and the backward pass if a tile's gradient needs nothing from the other
tiles, as under a mean of per-row losses. Where something lies between them that tiles cannot run,
such as later layers or a function of a whole sequence, a later loop runs what follows. It computes
again the wide values that it needs.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, OpResult, SSAValue

from shardir.dialects.blocks.stacks import LoopBeginOp, LoopEndOp
from shardir.dialects.calls import YieldOp
from shardir.passes.cost.compute import is_product
from shardir.passes.dataflow import producers
from shardir.passes.pipelining.placement import uses_shared_generator
from shardir.passes.tiling.regions import WideRegion
from shardir.passes.tiling.rows import (
    Cut,
    position_of_result,
    results_with_rows,
    whole_cut_of,
)


class TileLoop(NamedTuple):
    """The ops that one `dist.tiles` will run, before they are outlined."""

    ops: dict[Operation, Cut]
    """What a tile runs, in order."""
    outputs: list[OpResult]
    """The narrow results that are read after it."""


def loops_of(
    region: WideRegion, ops: Sequence[Operation], free: Container[Operation]
) -> list[TileLoop]:
    """Returns the loops that run a region, in order.

    `ops` are all ops of the block. Those in `free` may join a loop, if they lie between two of the
    region's ops.
    """
    cuts = _with_followers(region, free)
    levels = _levels(ops, cuts, region)
    bodies: dict[int, set[Operation]] = {}
    for op in region.cuts:
        if any(result not in region.wide for result in op.results):
            _add_with_sources(op, bodies.setdefault(levels[op], set()), cuts, levels, region)

    def is_read_later(value: SSAValue, level: int) -> bool:
        users = {use.operation for use in value.uses}
        other_bodies = (body for other, body in bodies.items() if other != level)
        return not users <= bodies[level] or any(users & body for body in other_bodies)

    loops = []
    for level, body in sorted(bodies.items()):
        members = [op for op in ops if op in body]
        own = [result for op in members if levels[op] == level for result in op.results]
        outputs = [
            value for value in own if value not in region.wide and is_read_later(value, level)
        ]
        loops.append(TileLoop({op: cuts[op] for op in members}, outputs))
    return loops


def predecessors(ops: Sequence[Operation]) -> Iterator[tuple[Operation, list[Operation]]]:
    """Yields each op with those that must run before it.

    Beside the producers of its operands, random ops that share a generator keep their order, and
    nothing moves past the point where a call yields, or into or out of the loop of a stack.
    """
    last_random: list[Operation] = []
    last_barrier: list[Operation] = []
    for index, op in enumerate(ops):
        sources = producers(op) + last_barrier
        if uses_shared_generator(op):
            sources += last_random
            last_random = [op]
        if isinstance(op, YieldOp | LoopBeginOp | LoopEndOp):
            sources = list(ops[:index])
            last_barrier = [op]
        yield op, sources


def _with_followers(region: WideRegion, free: Container[Operation]) -> dict[Operation, Cut]:
    """Returns the region's ops, and the cheap ones that can go on from them tile by tile."""
    cuts = dict(region.cuts)
    pending = list(region.cuts)
    while pending:
        op = pending.pop()
        for result, rows in results_with_rows(op, cuts[op]):
            if rows is None:
                continue
            for use in result.uses:
                user = use.operation
                may_join = user not in cuts and user in free and not is_product(user)
                if may_join and (cut := whole_cut_of(user, use.index, rows)):
                    cuts[user] = cut
                    pending.append(user)
    return cuts


def _passes_within_tile(op: Operation, position: int, cuts: dict[Operation, Cut]) -> bool:
    """Returns whether an operand is made with the very rows that `op` reads it by."""
    value = op.operands[position]
    if not isinstance(value, OpResult) or value.op not in cuts:
        return False
    read_by = cuts[op][position]
    return read_by is not None and read_by == cuts[value.op][position_of_result(value)]


def _levels(
    ops: Sequence[Operation], cuts: dict[Operation, Cut], region: WideRegion
) -> dict[Operation, int]:
    """Returns the level of each op that depends on the region: how many loops must end before it.

    The ops of one level can share a loop.
    """
    levels: dict[Operation, int] = {}
    for op, sources in predecessors(ops):
        awaited = _needed_whole(op, sources, cuts) if op in cuts else set()
        bounds = [
            levels[source] + 1 if source in awaited else levels[source]
            for source in sources
            if source in levels
        ]
        if bounds or op in region.cuts:
            levels[op] = max(bounds, default=0)
    return levels


def _needed_whole(
    op: Operation, sources: Sequence[Operation], cuts: dict[Operation, Cut]
) -> set[Operation | Block]:
    """Returns the sources that must have finished all their rows before a tile of `op` can run."""
    operands = enumerate(op.operands)
    whole = {value.owner for index, value in operands if not _passes_within_tile(op, index, cuts)}
    return whole.union(source for source in sources if source not in cuts)


def _add_with_sources(
    root: Operation,
    body: set[Operation],
    cuts: dict[Operation, Cut],
    levels: dict[Operation, int],
    region: WideRegion,
) -> None:
    """Adds `root` to a loop's body, with the ops that must run in the same tile.

    No loop keeps a wide value, so its op is added whatever its level. The op of a narrow value is
    added only at the root's level, since an earlier loop returns the others.
    """
    pending = [root]
    while pending:
        op = pending.pop()
        if op in body:
            continue
        body.add(op)
        pending += [
            value.op
            for position, value in enumerate(op.operands)
            if isinstance(value, OpResult) and _passes_within_tile(op, position, cuts)
            if value in region.wide or levels[value.op] == levels[root]
        ]
