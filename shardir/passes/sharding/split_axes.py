"""The pass that splits an axis of the mesh in parts, so that a layout can survive a reshape."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import is_tensor, open_layout_of, tensor_of
from shardir.dialects.module import mesh_of, replace_mesh, states_of, steps_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import divisors, is_static
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.hints import splits_unevenly
from shardir.passes.sharding.inference import is_open


@dataclass(frozen=True)
class SplitAxes(ModulePass):
    """Splits an axis in parts where a reshape cuts a dim within it, so that no data has to move.

    Runs before `propagate`. If `a = 16` splits 4096 columns that are viewed as 8 x 512, the mesh
    gets `a.0 = 8` for the 8 and `a.1 = 2` for the 512. `a` then means both. An axis stays as it is if
    it splits some tensor unevenly, or if state that already exists lies on the mesh.
    """

    name = "split-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        states = states_of(op).values()
        mesh = mesh_of(op)
        axes = [axis for axis in mesh.axes if _may_split(axis, in_model=bool(states))]
        if not axes or any(state.is_pinned for state in states):
            return
        written = [
            (value, layout)
            for value, layout in _written_layouts(op)
            if any(axis in axes for axis in layout.split_axes)
        ]
        if not written or not any(map(is_open, steps_of(op))):
            return
        classes = FactorClasses(steps_of(op))
        majors = defaultdict[Axis, set[int]](set)
        for value, layout in written:
            for dim, leaves in zip(layout.dims, classes.leaves(value), strict=True):
                for axis, major in _cuts_within_axes(dim, leaves, in_model=bool(states)):
                    majors[axis].add(major)
        parts = {
            axis: _parts(axis, sizes)
            for axis, sizes in majors.items()
            if axis in axes and not splits_unevenly(op, axis)
        }
        if parts:
            replace_mesh(
                op, mesh.with_axes(p for axis in mesh.axes for p in parts.get(axis, [axis]))
            )


def _may_split(axis: Axis, *, in_model: bool) -> bool:
    """Returns whether an axis has parts to give. In a model, other passes own those of the batch."""
    is_reserved = axis.is_microbatch or axis.has_role(AxisRole.PIPELINE)
    is_whole = axis.name == axis.base_name and len(divisors(axis.size)) > 2
    return is_whole and not is_reserved and not (in_model and axis.splits_batch)


def _written_layouts(module: ModuleOp) -> Iterator[tuple[SSAValue, Layout]]:
    """Yields the values whose layouts the user has given. The planner's already suit the reshapes."""
    mesh = mesh_of(module)
    states = states_of(module)
    is_given = options_of(module).plan == "given"
    for function in steps_of(module):
        for argument in filter(is_tensor, function.args):
            yield from _layout_of(argument, argument.type, mesh)
        for op in function.body.block.ops:
            if isinstance(op, ConstrainOp):
                yield op.result, op.constraint_on(mesh).base
            elif isinstance(op, LoadOp):
                if is_given or not states[op.symbol].why:
                    yield from _layout_of(op.results[0], states[op.symbol].type, mesh)
            elif not states:  # a trace writes no layout on an op
                for result in filter(is_tensor, op.results):
                    yield from _layout_of(result, result.type, mesh)


def _layout_of(value: SSAValue, type_: Attribute, mesh: Mesh) -> Iterator[tuple[SSAValue, Layout]]:
    if layout := tensor_of(type_).layout:
        yield value, layout
    elif written := open_layout_of(type_):
        yield value, written.on_mesh(mesh)


def _cuts_within_axes(
    dim: Dim, leaves: Sequence[FactorClass], *, in_model: bool
) -> Iterator[tuple[Axis, int]]:
    """Yields each axis of a dim that the edge of a leaf falls within, with its ranks before that.

    A model gains nothing if the part after the edge would split what must stay whole.
    """
    if not is_static([*(factor.size for factor in dim), *(leaf.size for leaf in leaves)]):
        return
    edge = 1
    for leaf, following in pairwise(leaves):
        edge *= leaf.size
        if in_model and (following.whole or following.contracted):
            continue
        for axis, before in _places_of_axes(dim):
            if (
                edge % before == 0
                and 1 < (major := math.gcd(edge // before, axis.size)) < axis.size
            ):
                yield axis, major


def _places_of_axes(dim: Dim) -> Iterator[tuple[Axis, int]]:
    """Yields each axis of a dim, with the number of parts that the dim is in before that cuts."""
    outer = 1
    for size, axes in dim:
        before = outer
        for axis in axes:
            yield axis, before
            before *= axis.size
        outer *= size


def _parts(axis: Axis, majors: Iterable[int]) -> list[Axis]:
    """Returns the parts of an axis whose first ones multiply to as many of `majors` as they can."""
    chain = [1]
    for major in (*sorted(majors), axis.size):
        if major % chain[-1] == 0:
            chain.append(major)
    sizes = (later // earlier for earlier, later in pairwise(chain))
    return [Axis(f"{axis.name}.{index}", size) for index, size in enumerate(sizes)]
