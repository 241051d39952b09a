"""Takes a tensor into a manual region as each rank's shard, and puts the shards together again."""

import math
from collections.abc import Sequence

from torch import Tensor

from shardir.dialects.dist.dims import axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.frontend.tracing.manual.collectives import REDUCTIONS, joined, parts_of
from shardir.frontend.tracing.manual.markers import stack, unstack


def own_shard(x: Tensor, layout: Layout) -> Tensor:
    """Returns each rank's shard of `x`. Of the sizes in `layout`, it reads those of split dims."""
    for dim, factors in enumerate(layout.dims):
        if not axes_of(factors):
            continue
        x = x.unflatten(dim, [size for size, _ in factors])
        for position, (_, axes) in enumerate(factors):
            for axis in axes:
                x = unstack(parts_of(x, axis, dim + position), axis)
        x = x.flatten(dim, dim + len(factors) - 1)
    return x


def whole_of(shard: Tensor, layout: Layout) -> Tensor:
    """Returns the tensor that has these shards in `layout`. It undoes `own_shard`."""
    x = shard
    for axis in layout.partial:
        x = REDUCTIONS[layout.reduction](stack(x, axis))
    for dim, factors in enumerate(layout.dims):
        if not axes_of(factors):
            continue
        x = x.unflatten(dim, [size // ranks_along(axes) for size, axes in factors])
        for position, (_, axes) in enumerate(factors):
            for axis in reversed(axes):
                x = joined(stack(x, axis), dim + position)
        x = x.flatten(dim, dim + len(factors) - 1)
    return x


def ranks_along(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
