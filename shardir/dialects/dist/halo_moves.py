"""Works out which indices pass between which ranks in a `dist.halo` or a `dist.halo_sum`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardir.dialects.dist.dims import Axes, Factor
from shardir.dialects.dist.mesh import grid
from shardir.dialects.sizes import Size
from shardir.support.caches import shape_cache

FILL = -1
"""The source of a run that repeats a constant."""


class Run(NamedTuple):
    """A stretch of a line: `length` indices of a tensor, from `start` on, `step` apart."""

    source: int
    start: Size
    length: Size
    step: int = 1
    """A positive one reads forwards, -1 backwards, and 0 repeats one index."""


class Move(NamedTuple):
    """Evenly spaced indices of one rank's shard of a source, and their places in a rank's window.

    Ranks are positions along the axes. A move from `FILL` stays on its rank.
    """

    source: int
    holder: int
    held: range
    reader: int
    read: range
    step: int


class Line(NamedTuple):
    """The runs of an exchange, with the fixed sizes of the dims that `axes` cut into blocks."""

    runs: tuple[Run, ...]
    stride: int | None
    """How far apart the ranks' windows begin. With None, each begins where the last one ends."""
    axes: Axes
    windows: int
    """The length of all windows together."""
    sources: tuple[int, ...]


@shape_cache
def moves_of(line: Line) -> tuple[Move, ...]:
    """Returns the moves that make up every rank's window."""
    shards = [_spans(size, line.axes) for size in line.sources]
    moves: list[Move] = []
    for reader, span in enumerate(_spans(line.windows, line.axes)):
        first = span.start if line.stride is None else reader * line.stride
        for run, place in _within(line.runs, range(first, first + len(span))):
            if run.source == FILL:
                moves.append(Move(FILL, reader, range(0), reader, place, 0))
            else:
                moves += _from_holders(run, shards[run.source], reader, place)
    return tuple(moves)


def most_sent(line: Line, *, by_readers: bool) -> int:
    """Returns how many indices the busiest rank sends to others, as a holder or as a reader."""
    sent = Counter[int]()
    for move in moves_of(line):
        if move.holder != move.reader:
            sent[move.reader if by_readers else move.holder] += len(move.held)
    return max(sent.values(), default=0)


def _spans(size: int, axes: Axes) -> list[range]:
    return [Factor(size, axes).span(coords) for coords in grid(axes)]


def _within(runs: Sequence[Run], window: range) -> Iterator[tuple[Run, range]]:
    """Yields the part of each run that a window covers, with its place in the window."""
    offset = 0
    for run in (*runs, Run(FILL, 0, window.stop, 0)):
        start = max(offset, window.start)
        stop = min(offset + run.length, window.stop)
        if start < stop:
            part = run._replace(start=run.start + (start - offset) * run.step, length=stop - start)
            yield part, range(start - window.start, stop - window.start)
        offset += run.length


def _from_holders(run: Run, shards: Sequence[range], reader: int, place: range) -> Iterator[Move]:
    """Yields a move for each rank that holds a part of a run."""
    lowest, highest = sorted((run.start, run.start + (run.length - 1) * run.step))
    indices = range(lowest, highest + 1, max(run.step, 1))
    for holder in range(bisect_right(shards, lowest, key=lambda shard: shard.stop), len(shards)):
        shard = shards[holder]
        if shard.start > highest:
            return
        first = bisect_left(indices, shard.start)
        last = bisect_left(indices, shard.stop)
        if own := indices[first:last]:
            skipped = first if run.step > 0 else len(indices) - last
            read = place[skipped : skipped + len(own)] if run.step else place
            held = range(own.start - shard.start, own.stop - shard.start, own.step)
            yield Move(run.source, holder, held, reader, read, run.step)
