"""Groups of ranks for ZeRO, as a part of a mesh axis (HSDP)."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.dist.axes import Axis, AxisRole
from shardir.dialects.dist.dims import divisors
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of, replace_mesh
from shardir.dialects.settings import update_options
from shardir.errors import ShardirError
from shardir.passes.sharding.zero import group_axes


@dataclass(frozen=True)
class GroupZero(ModulePass):
    """Splits a mesh axis so that the last data axes hold `zero_group` ranks: `dp = 8` becomes `dp.0 = 2, dp.1 = 4`.

    Runs before `propagate`. `master-weights` then shards state over the group's axes alone, and the rest follows from
    the layouts: a gradient is reduce-scattered within the group, its shard is all-reduced across the groups, and
    parameters are gathered within the group.
    """

    name = "group-zero"

    zero_group: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size, mesh = update_options(op, zero_group=self.zero_group).zero_group, mesh_of(op)
        if size is not None and (grouped := with_group(mesh, size)) != mesh:
            replace_mesh(op, grouped)


def with_group(mesh: Mesh, size: int) -> Mesh:
    """`mesh`, with an axis split if a group of `size` neighbours ends inside it."""
    if size not in (sizes := group_sizes(mesh)):
        raise ShardirError(
            f"zero_group={size} does not divide the data ranks of <{mesh.notation}> into groups of neighbours; "
            f"the choices are {', '.join(map(str, sizes))}"
        )
    axes = group_axes(mesh, size)
    groups = math.prod(axis.size for axis in axes) // size
    if groups == 1:
        return mesh
    whole = axes[0]
    parts = Axis(f"{whole.name}.0", groups), Axis(f"{whole.name}.1", whole.size // groups)
    return mesh.with_axes(part for axis in mesh.axes for part in (parts if axis == whole else [axis]))


def group_sizes(mesh: Mesh) -> list[int]:
    """The values that `zero_group` can take, in ascending order. A part of an axis cannot be split again."""
    sizes = [1]
    for axis in reversed(mesh.axes_for(AxisRole.ZERO)):
        factors = divisors(axis.size) if axis.name == axis.base_name else [axis.size]
        sizes += [sizes[-1] * factor for factor in factors if factor > 1]
    return sizes
