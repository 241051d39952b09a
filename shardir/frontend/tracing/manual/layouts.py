"""Reads the layouts of a manual region's inputs and outputs.

They speak only of the manual axes, so `_` and `?` both leave a dim to the automatic ones.
"""

from torch import Tensor

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.notation import axes_by_dim, parse_open_layout
from shardir.frontend.tracing.manual.boundary import ranks_along
from shardir.support.errors import ShardirError


def input_layout(text: str, mesh: Mesh, x: Tensor) -> Layout:
    """Returns the layout in which `x` enters a region."""
    names, partial = axes_by_dim(text, x.shape)
    if partial:
        raise ShardirError(f"an input of a manual region cannot be partial, as {text!r} is")
    return _even_layout(
        text, mesh, [int(size) if own else 1 for size, own in zip(x.shape, names, strict=True)]
    )


def output_layout(text: str, mesh: Mesh, shard: Tensor) -> Layout:
    """Returns the layout of the tensor of which a region returns `shard`."""
    names, _ = axes_by_dim(text, shard.shape)
    ranks = [ranks_along([mesh.resolve(name)[0] for name in own]) for own in names]
    sizes = [
        int(size) * count if own else 1
        for size, count, own in zip(shard.shape, ranks, names, strict=True)
    ]
    return _even_layout(text, mesh, sizes)


def _even_layout(text: str, mesh: Mesh, sizes: list[int]) -> Layout:
    """Returns a layout whose shards are all alike. A dim that is not split may have any size."""
    layout = parse_open_layout(text, mesh, tuple(sizes)).base
    for axis in (*layout.split_axes, *layout.partial):
        if axis.has_role(AxisRole.PIPELINE):
            raise ShardirError(f"{axis.name!r} holds stages, so it cannot be manual")
    for dim, factors in enumerate(layout.dims):
        for size, axes in factors:
            if size % ranks_along(axes):
                raise ShardirError(
                    f"{text!r} cuts {size} elements of dim {dim} into {ranks_along(axes)} parts, but "
                    f"a manual region needs equal shards; pad to a multiple of {ranks_along(axes)}"
                )
    return layout
