"""Turning hints into layouts.

A hint only says "split dim 0 over tp". If later reshapes see that dim as (pieces, heads, head
size), the axis must go to the factor that needs no communication there. The factor classes tell
which.
"""

import math
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.declarations import Hint
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import open_layout_of, with_layout
from shardir.dialects.module import layouts_in, mesh_of, replace_mesh, states_of
from shardir.dialects.sizes import divides
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.experts import split_experts
from shardir.passes.sharding.splits import split_axis
from shardir.support.errors import ShardirError

_Placed = dict[tuple[FactorClass, str], Axes]
"""For a leaf and the name of a hinted axis, the parts of that axis that split the leaf."""


def resolve_hints(module: ModuleOp, classes: FactorClasses) -> None:
    """Gives each hinted state its layout. An axis too long for its factor may be split in two.

    A stack of experts that has no exact layout is split over `ep` as well.
    """
    states = states_of(module).values()
    unplaced = [state for state in states if state.tensor.layout is None]
    written = {state: layout for state in unplaced if (layout := open_layout_of(state.type))}
    hints = {state: hint for state in unplaced if (hint := state.hint)}
    for state, hint in hints.items():
        _check_hint(state, hint, mesh_of(module))
    leaves = {state: _leaves_of(state, hint.dim, classes) for state, hint in hints.items()}
    placed = _place_axes(module, hints, leaves)
    mesh = mesh_of(module)  # which placing may have changed
    for state, hint in hints.items():
        dims = list(Layout.replicated(mesh, state.tensor.shape).dims)
        if any((leaf, hint.axis) in placed for leaf in leaves[state]):
            axes = [placed.get((leaf, hint.axis), ()) for leaf in leaves[state]]
            dims[hint.dim] = _dim_of_leaves(mesh, leaves[state], axes)
        else:
            dims[hint.dim] = (Factor(state.tensor.shape[hint.dim], mesh.resolve(hint.axis)),)
        state.type = with_layout(state.type, Layout.of(mesh, dims))
    for state in states:
        if state.hint:
            state.hint = None
    split_experts(module, unplaced)
    for state, layout in written.items():  # hints only fill in the open dims
        if state.tensor.layout:
            state.type = with_layout(state.type, layout.nearest(state.tensor.layout))


def _check_hint(state: StateOp, hint: Hint, mesh: Mesh) -> None:
    subject = f"the hint of @{state.symbol}"
    if not 0 <= hint.dim < len(state.tensor.shape):
        raise error_at(state, f'{subject} must name one of its dims: {{dim = 0, axis = "tp"}}')
    try:
        mesh.resolve(hint.axis)
    except ShardirError as error:
        raise error_at(state, f"{subject} names an {error.message}") from None


def _leaves_of(state: StateOp, dim: int, classes: FactorClasses) -> list[FactorClass]:
    return classes.states[state.symbol][dim].leaves() if state.symbol in classes.states else []


def _place_axes(
    module: ModuleOp, hints: Mapping[StateOp, Hint], leaves: Mapping[StateOp, list[FactorClass]]
) -> _Placed:
    """Picks the leaves for each hint, so that states that share a leaf split it alike."""
    placed: _Placed = {}
    # A query weight has all the factors of a key weight and more, so it decides for both.
    for state in sorted(hints, key=lambda state: -len(leaves[state])):
        name = hints[state].axis
        if not any((leaf, name) in placed for leaf in leaves[state]):
            for leaf, axes in _place_axis(module, leaves[state], name).items():
                placed[leaf, name] = axes
    return placed


def _place_axis(
    module: ModuleOp, leaves: Sequence[FactorClass], name: str
) -> dict[FactorClass, Axes]:
    """Puts an axis on the first leaf that can be split, and on the next if the first is too small.

    With 2 KV groups of 4 heads, `tp = 8` becomes `tp.0 = 2` for the groups and `tp.1 = 4` within.
    """
    free = [leaf for leaf in leaves if not leaf.whole]
    if all(leaf.contracted for leaf in free):
        # Slicing an uneven fused projection marks its heads as whole, but attention still splits
        # them best.
        free = [leaf for leaf in leaves if leaf.batched] or free
    if not free:
        return {}
    mesh = mesh_of(module)
    ranks = mesh.size_of(name)
    first = free[0]
    second = next((leaf for leaf in free[1:] if not leaf.contracted and leaf is not first), None)
    major = math.gcd(first.size, ranks)
    if second and first.size < ranks and _shrinks_shards(first, second, major, ranks // major):
        if major == 1:
            return {first: (), second: mesh.resolve(name)}
        if parts := _axis_in_two(module, name, major):
            return {first: parts[:1], second: parts[1:]}
    return {first: mesh.resolve(name)}


def _shrinks_shards(first: FactorClass, second: FactorClass, major: int, minor: int) -> bool:
    """Returns whether splitting both leaves gives smaller shards than splitting `first` alone."""
    of_second = -(-second.size // minor)  # rounded up
    return first.size // major * of_second < second.size


def _dim_of_leaves(mesh: Mesh, leaves: Sequence[FactorClass], axes: Sequence[Axes]) -> Dim:
    """Returns the dim in which each leaf is split by its `axes`.

    A leaf may occur twice in a dim, and then only one of the two is split. That is the last, which
    in a fused projection lies within each piece, unless the leaf leads the dim.
    """
    split_at = {own: index for index, own in enumerate(axes)} | {axes[0]: 0}
    factors: list[Factor] = []
    for index, (leaf, own) in enumerate(zip(leaves, axes, strict=True)):
        # An axis may have been split in two since it was placed.
        parts = tuple(part for axis in own for part in mesh.resolve(axis.name))
        factors.append(Factor(leaf.size, parts if split_at[own] == index else ()))
    return tuple(factors)


def _axis_in_two(module: ModuleOp, name: str, major: int) -> Axes | None:
    """Returns an axis as two parts, the first of size `major`. The mesh changes if need be.

    Returns None if it is split in another way already, or if that would change a written layout.
    """
    mesh = mesh_of(module)
    first, *others = mesh.resolve(name)
    if others:
        return (first, *others) if first.size == major else None
    is_a_part = "." in name
    if is_a_part or splits_unevenly(module, first):
        return None
    finer_mesh, parts = split_axis(mesh, first, major)
    replace_mesh(module, finer_mesh)
    return parts


def splits_unevenly(module: ModuleOp, axis: Axis) -> bool:
    """Returns whether a written layout has uneven shards along `axis`, whose cuts would move."""
    factors = (factor for layout in layouts_in(module) for dim in layout.dims for factor in dim)
    return any(
        axis in axes and not divides(math.prod(each.size for each in axes), size)
        for size, axes in factors
    )
