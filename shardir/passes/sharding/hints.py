"""From hints to layouts: picking the factor of a dim that an axis can split with no communication later."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.declarations import Hint
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import with_layout
from shardir.dialects.module import layouts_in, mesh_of, replace_mesh, states_of
from shardir.dialects.sizes import divides
from shardir.errors import ShardirError
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.experts import split_experts


def resolve_hints(module: ModuleOp, classes: FactorClasses) -> None:
    """Gives each hinted state its layout. An axis that is too long for its factor may be split in two.

    A stack of experts that has no exact layout is split over `ep` as well.
    """
    unplaced = [state for state in states_of(module).values() if state.tensor.layout is None]
    hinted = {state: state.hint for state in states_of(module).values() if state.hint}
    hints = {state: hint for state, hint in hinted.items() if state.tensor.layout is None}
    for state, hint in hints.items():
        _check_hint(state, hint, mesh_of(module))
    leaves = {state: _leaves_of(state, dim, classes) for state, (dim, _) in hints.items()}
    chosen: dict[tuple[FactorClass, str], Axes] = {}
    # A query weight has all the factors of a key weight and more, so it decides for both.
    for state in sorted(hints, key=lambda state: -len(leaves[state])):
        axis = hints[state].axis
        if not any((leaf, axis) in chosen for leaf in leaves[state]):
            chosen |= {(leaf, axis): axes for leaf, axes in _place(module, leaves[state], axis).items()}

    mesh = mesh_of(module)
    for state, (dim, axis) in hints.items():
        dims = list(Layout.replicated(mesh, state.tensor.shape).dims)
        dims[dim] = (Factor(state.tensor.shape[dim], mesh.resolve(axis)),)
        if any((leaf, axis) in chosen for leaf in leaves[state]):
            dims[dim] = _factors(mesh, leaves[state], [chosen.get((leaf, axis), ()) for leaf in leaves[state]])
        state.type = with_layout(state.type, Layout.of(mesh, dims))
    for state in hinted:
        state.hint = None
    split_experts(module, unplaced)


def _check_hint(state: StateOp, hint: Hint, mesh: Mesh) -> None:
    if not 0 <= hint.dim < len(state.tensor.shape):
        raise error_at(state, f'the hint of @{state.symbol} must name one of its dims: {{dim = 0, axis = "tp"}}')
    try:
        mesh.resolve(hint.axis)
    except ShardirError as error:
        raise error_at(state, f"the hint of @{state.symbol} names an {error.message}") from None


def _leaves_of(state: StateOp, dim: int, classes: FactorClasses) -> list[FactorClass]:
    return classes.states[state.symbol][dim].leaves() if state.symbol in classes.states else []


def _factors(mesh: Mesh, leaves: Sequence[FactorClass], axes: Sequence[Axes]) -> Dim:
    """The dim with each leaf's axes. A class may occur twice in a dim, and then only one of the two is split.

    That is the last, which in a fused projection lies within each piece, unless the class leads the dim.
    """
    places = {own: index for index, own in enumerate(axes)} | {axes[0]: 0}
    return tuple(
        Factor(leaf.size, tuple(part for axis in own for part in mesh.resolve(axis.name) if places[own] == index))
        for index, (leaf, own) in enumerate(zip(leaves, axes, strict=True))
    )


def _place(module: ModuleOp, leaves: Sequence[FactorClass], name: str) -> dict[FactorClass, Axes]:
    """Puts an axis on the first factor that can be split, or partly on the next if the first is too small for it."""
    free = [leaf for leaf in leaves if not leaf.whole]
    if all(leaf.contracted for leaf in free):
        # Slicing an uneven fused projection marks its heads as unsplittable, but attention still splits them best.
        free = [leaf for leaf in leaves if leaf.batched] or free
    if not free:
        return {}
    mesh, first = mesh_of(module), free[0]
    second = next((leaf for leaf in free[1:] if not leaf.contracted and leaf is not first), None)
    size = mesh.size_of(name)
    major = math.gcd(first.size, size)
    if second and first.size < size and first.size // major * -(-second.size * major // size) < second.size:
        if major == 1:
            return {first: (), second: mesh.resolve(name)}
        if parts := _split_axis(module, name, major):
            return {first: parts[:1], second: parts[1:]}
    return {first: mesh.resolve(name)}


def _split_axis(module: ModuleOp, name: str, major: int) -> Axes | None:
    """Splits a mesh axis in two, the first of size `major`. Gives None if that would change a written layout."""
    mesh = mesh_of(module)
    whole, *others = mesh.resolve(name)
    if others or "." in name:
        return (whole, *others) if others and whole.size == major else None
    factors = (factor for layout in layouts_in(module) for dim in layout.dims for factor in dim)
    if any(whole in own and not divides(math.prod(axis.size for axis in own), size) for size, own in factors):
        return None
    parts = Axis(f"{name}.0", major), Axis(f"{name}.1", whole.size // major)
    replace_mesh(module, mesh.with_axes(part for axis in mesh.axes for part in (parts if axis == whole else [axis])))
    return parts
