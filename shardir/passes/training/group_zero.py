"""The pass that confines ZeRO to groups of ranks, as HSDP does, by splitting a mesh axis."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import divisors
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import mesh_of, replace_mesh
from shardir.dialects.settings import update_options
from shardir.passes.sharding.splits import split_axis
from shardir.passes.sharding.zero import group_axes
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class GroupZero(ModulePass):
    """Splits a mesh axis so that the last data axes hold `zero_group` ranks.

    With `zero_group=4`, `dp = 8` becomes `dp.0 = 2, dp.1 = 4`. Runs before `propagate`.
    `master-weights` then shards state over the group's axes alone, and the rest follows from the
    layouts: a gradient is reduce-scattered within the group, its shard is all-reduced across the
    groups, and parameters are gathered within the group.
    """

    name = "group-zero"

    zero_group: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size = update_options(op, zero_group=self.zero_group).zero_group
        mesh = mesh_of(op)
        grouped = mesh if size is None else with_group(mesh, size)
        if grouped != mesh:
            replace_mesh(op, grouped)


def with_group(mesh: Mesh, size: int) -> Mesh:
    """Returns `mesh`, with an axis split if a group of `size` neighbours ends inside it."""
    sizes = group_sizes(mesh)
    if size not in sizes:
        raise ShardirError(
            f"zero_group={size} does not divide the data ranks of <{mesh.notation}> into groups of "
            f"neighbours; the choices are {', '.join(map(str, sizes))}"
        )
    axes = group_axes(mesh, size)
    groups = math.prod(axis.size for axis in axes) // size
    if groups == 1:
        return mesh
    grouped, _ = split_axis(mesh, axes[0], groups)
    return grouped


def group_sizes(mesh: Mesh) -> list[int]:
    """Returns the values that `zero_group` can take, in ascending order."""
    sizes = [1]
    for axis in reversed(mesh.axes_for(AxisRole.ZERO)):
        is_a_part = axis.name != axis.base_name  # which cannot be split again
        factors = [axis.size] if is_a_part else divisors(axis.size)
        inner_ranks = sizes[-1]
        sizes += [inner_ranks * factor for factor in factors if factor > 1]
    return sizes
