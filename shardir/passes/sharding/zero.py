"""ZeRO as layouts: a state's shard is split further over the data-parallel ranks.

`master-weights` applies these layouts. The passes before it use this file to take them off again,
so that a ZeRO split never spreads to activations.
"""

import math

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.settings import options_of
from shardir.passes.sharding.experts import stacked_experts
from shardir.support.errors import ShardirError


def zero_axes(module: ModuleOp) -> Axes:
    """Returns the axes that ZeRO splits state over. There are none at stage 0."""
    options = options_of(module)
    mesh = mesh_of(module)
    if not options.zero:
        return ()
    if not mesh.axes_for(AxisRole.ZERO):
        raise ShardirError(
            f"zero={options.zero} splits state over the axis 'dp', but the mesh is {mesh}; "
            "add one, or use zero=0"
        )
    return group_axes(mesh, options.zero_group)


def group_axes(mesh: Mesh, size: int | None) -> Axes:
    """Returns the axes of one ZeRO group: the fewest last data axes that hold `size` ranks.

    Without a size, that is all of them. After `group-zero` they hold exactly so many ranks.
    """
    axes = tuple(axis for axis in mesh.axes_for(AxisRole.ZERO) if axis.size > 1)
    while size and axes and math.prod(axis.size for axis in axes[1:]) >= size:
        axes = axes[1:]
    return axes


def parameter_zero_axes(module: ModuleOp) -> dict[str, Axes]:
    """Returns the axes that ZeRO 3 adds to each parameter's layout.

    A stack of experts has `ep` from its plan already, so ZeRO adds only the others.
    """
    if options_of(module).zero != 3:
        return {}
    axes = zero_axes(module)
    others = tuple(axis for axis in axes if not axis.has_role(AxisRole.EXPERT))
    experts = stacked_experts(module) if others != axes else {}
    parameters = (name for name, state in states_of(module).items() if state.role == "parameter")
    return {name: others if name in experts else axes for name in parameters}


def zero_layout(layout: Layout, axes: Axes) -> Layout:
    """Returns `layout`, split further over those of `axes` along which it has copies.

    The axes go to the factor that leaves the smallest shards.
    """
    axes = tuple(axis for axis in axes if axis in layout.replica_axes)
    if not axes:
        return layout
    candidates = [
        layout.with_dim(index, finer)
        for index, dim in enumerate(layout.dims)
        for finer in algebra.subdivisions(dim, axes)
    ]
    return min(candidates, key=lambda candidate: candidate.largest_shard, default=layout)


def before_zero(layout: Layout, axes: Axes) -> Layout:
    """Undoes `zero_layout`. A split that ZeRO would not have made is the user's, and stays."""
    gathered = layout.with_dims(_gathered(dim, axes) for dim in layout.dims)
    return gathered if zero_layout(gathered, axes) == layout else layout


def _gathered(dim: Dim, axes: Axes) -> Dim:
    """Returns `dim` without `axes`, with every other axis cutting where it did.

    `(2:dp, 7:tp)` is spelled `14:dp*tp`, and without `dp` must give `(2, 7:tp)`, not `14:tp`.
    """
    factors: list[Factor] = []
    for size, nested in dim:
        while nested and size % nested[0].size == 0:
            factors.append(Factor(nested[0].size, nested[:1]))
            size //= nested[0].size
            nested = nested[1:]
        factors.append(Factor(size, nested))
    return tuple(
        Factor(size, tuple(axis for axis in nested if axis not in axes)) for size, nested in factors
    )
