"""Decides how many tiles a region's rows are cut into, and how long each tile is."""

import math

from shardir.dialects.dist.dims import Axes, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.tiles import Rows, Tiling
from shardir.dialects.sizes import Size, bounds, ceildiv, maximum, minimum, upper_bound

_LEAST_SPLIT_ROWS = 2
"""The fewest rows that the last tile may have if ranks split it.

The rules take a dim of size 1 for one that broadcasts, which no axis splits.
"""


def tiling_of(rows: Rows, count: int) -> Tiling:
    """Cuts each rank's share of the rows into at most `count` tiles."""
    count = max(min(count, most_tiles(rows)), 1)
    if not isinstance(rows.size, int):
        return Tiling(rows.size, count, rows.ranks * _symbolic_length(rows, count))
    length = ceildiv(rows.longest_share, count)
    # Even the rank with the fewest rows must fill every tile but the last.
    tiles = min(ceildiv(rows.longest_share, length), rows.shortest_share // length + 1)
    last_length = rows.size - (tiles - 1) * rows.ranks * length
    if rows.axes and tiles > 1 and last_length < _LEAST_SPLIT_ROWS:
        # The last tile takes one row from each other tile, or one whole tile if that is less.
        if tiles <= length:
            length -= 1
        else:
            tiles -= 1
    return Tiling(rows.size, tiles, rows.ranks * length)


def most_tiles(rows: Rows) -> int:
    """Returns the number of tiles if each has one row on each rank.

    Every rank must have a row for each tile but the last.
    """
    return min(upper_bound(rows.longest_share), upper_bound(rows.shortest_share) + 1)


def most_tiles_within_limit(rows: Rows, layout: Layout) -> int:
    """Returns the most tiles with which a smaller batch is sure to meet the same memory limit.

    The last tile takes the rows that are left over, and these must fit into a tile's length. There
    may be as many as one rank has more than another, and with symbolic rows, one more for each
    other tile. `layout` is that of a tensor with these `rows`.
    """
    most = most_tiles(rows)
    axes = rows.axes or _even_split(rows, layout)
    left_over = sum(axis.size - 1 for axis in axes)
    if not isinstance(rows.size, int):
        counts = range(1, math.isqrt(most) + 2)
        fitting = (count for count in counts if count - 1 + left_over <= ceildiv(most, count))
        return max(fitting, default=1)
    if rows.axes or not left_over:
        return most
    shortest_tile = max(left_over, _LEAST_SPLIT_ROWS)
    return max(most // shortest_tile, 1)


def _even_split(rows: Rows, layout: Layout) -> Axes:
    """Returns the axes that split the rows evenly now, and might not in a batch of another size."""
    parts = rows.parts(layout)
    size, axes = parts[0][-1] if parts else Factor(1)
    return axes if size == math.prod(axis.size for axis in axes) else ()


def _symbolic_length(rows: Rows, count: int) -> Size:
    """Returns a rank's share of each tile but the last, where the number of rows is symbolic.

    It rounds down, so that rows are left for the last tile.
    """
    if count == 1 or math.isinf(bounds(rows.size)[1]):
        return rows.shortest_share // count
    at_upper_bound = ceildiv(upper_bound(rows.longest_share), count)
    return minimum(at_upper_bound, maximum(rows.shortest_share - 1, 0) // (count - 1))
