"""ZeRO as layouts: a state's shard is split further over the data-parallel ranks."""

import math

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.settings import options_of
from shardir.errors import ShardirError
from shardir.passes.sharding.experts import stacked_experts


def zero_axes(module: ModuleOp) -> Axes:
    """The axes that ZeRO splits state over. There are none at stage 0."""
    zero, mesh = options_of(module).zero, mesh_of(module)
    if not zero:
        return ()
    if not mesh.axes_for(AxisRole.ZERO):
        raise ShardirError(
            f"zero={zero} splits state over the axis 'dp', but the mesh is {mesh}; add one, or use zero=0"
        )
    return group_axes(mesh, options_of(module).zero_group)


def group_axes(mesh: Mesh, size: int | None) -> Axes:
    """The fewest last data axes that hold `size` ranks, or all of them. After `group-zero` they hold just so many."""
    axes = tuple(axis for axis in mesh.axes_for(AxisRole.ZERO) if axis.size > 1)
    while size and axes and math.prod(axis.size for axis in axes[1:]) >= size:
        axes = axes[1:]
    return axes


def parameter_zero_axes(module: ModuleOp) -> dict[str, Axes]:
    """The axes that ZeRO 3 adds to each parameter's layout. A stack of experts has `ep` from its plan already."""
    if options_of(module).zero != 3:
        return {}
    axes = zero_axes(module)
    others = tuple(axis for axis in axes if not axis.has_role(AxisRole.EXPERT))
    experts = stacked_experts(module) if others != axes else {}
    parameters = (name for name, state in states_of(module).items() if state.role == "parameter")
    return {name: others if name in experts else axes for name in parameters}


def zero_layout(layout: Layout, axes: Axes) -> Layout:
    """Each rank's shard split further over those of `axes` that hold copies, in the factor that balances best."""
    axes = tuple(axis for axis in axes if axis in layout.replica_axes)
    if not axes:
        return layout
    candidates = [
        layout.with_dims((*layout.dims[:index], finer, *layout.dims[index + 1 :]))
        for index, dim in enumerate(layout.dims)
        for finer in algebra.subdivisions(dim, axes)
    ]
    return min(candidates, key=lambda candidate: candidate.largest_shard, default=layout)


def before_zero(layout: Layout, axes: Axes) -> Layout:
    """The inverse of `zero_layout`. A split that ZeRO would not have made comes from the user's plan, and stays."""
    gathered = layout.with_dims(_gathered(dim, axes) for dim in layout.dims)
    return gathered if zero_layout(gathered, axes) == layout else layout


def _gathered(dim: Dim, axes: Axes) -> Dim:
    """`dim` without `axes`. `(2:dp, 7:tp)` is spelled `14:dp*tp`, and must give `(2, 7:tp)`, not `14:tp`."""
    factors: list[Factor] = []
    for size, nested in dim:
        while nested and size % nested[0].size == 0:
            factors.append(Factor(nested[0].size, nested[:1]))
            size, nested = size // nested[0].size, nested[1:]
        factors.append(Factor(size, nested))
    return tuple(Factor(size, tuple(axis for axis in nested if axis not in axes)) for size, nested in factors)
