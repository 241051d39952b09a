"""The dims that `dynamic=` names."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardir.frontend.inputs import paths_named_by
from shardir.frontend.tracing.variables import Slot
from shardir.interop import trees
from shardir.options.kinds import Bounds
from shardir.support.errors import ShardirError

UNBOUNDED = (1, None)


def named_dims(batch: Any, dynamic: bool | Mapping[Any, Any] | None) -> dict[Slot, Bounds]:
    """Returns the bounds of each dim of the batch that `dynamic` names.

    A dim of another tensor is taken along if it has the same position and size, as the labels'
    length does.
    """
    tensors, tree = trees.flatten(batch)
    shapes = {path: tensor.shape for path, tensor in zip(trees.paths(tree), tensors, strict=True)}
    sizes = {
        Slot(path, dim): size for path, shape in shapes.items() for dim, size in enumerate(shape)
    }
    if not isinstance(dynamic, Mapping):
        return dict.fromkeys(sizes if dynamic else (), UNBOUNDED)
    named: dict[Slot, Any] = {}
    # Entries for one tensor come last, so that they override those for a dim of all tensors.
    for key, entry in sorted(dynamic.items(), key=lambda item: isinstance(item[1], Mapping)):
        if isinstance(entry, Mapping):
            own = {path: shapes[path] for path in paths_named_by("dynamic", key, tree)}
            named |= {slot: bounds for dim, bounds in entry.items() for slot in _slots(dim, own)}
        else:
            named.update((slot, entry) for slot in _slots(key, shapes))
    alike = {(slot.dim, sizes[slot]): bounds for slot, bounds in named.items()}
    taken_along = {
        slot: alike[slot.dim, size] for slot, size in sizes.items() if (slot.dim, size) in alike
    }
    return taken_along | named


def _slots(dim: int, shapes: Mapping[trees.Path, Sequence[int]]) -> list[Slot]:
    """Returns dim `dim` of each tensor that has one. Raises if none has."""
    slots = [
        Slot(path, dim % len(shape))
        for path, shape in shapes.items()
        if -len(shape) <= dim < len(shape)
    ]
    if not slots:
        listed = ", ".join(str(list(shape)) for shape in shapes.values())
        raise ShardirError(f"dynamic= names dim {dim}, but the shapes are {listed}")
    return slots


def require_within(slot: Slot, size: float, bounds: Bounds) -> None:
    """Raises if a size is outside its bounds. A size of 0 is always allowed."""
    least, most = bounds
    if size and (size < least or (most is not None and size > most)):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ShardirError(
            f"{slot} is {size}, but dynamic= says that it is {allowed}; widen the bounds"
        )
