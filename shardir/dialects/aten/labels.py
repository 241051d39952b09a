"""Labels for the dims of a tensor, which many rules share. A dim's name is its position in the result."""

from collections.abc import Container, Mapping
from itertools import zip_longest

from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Linear, Rule, Signature


def dims_of(shape: Shape, changed: Mapping[int, Label] | None = None) -> list[Label]:
    """Each dim under its position, except those that are `changed`."""
    return [(changed or {}).get(dim, dim) for dim in range(len(shape))]


def broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def broadcast_to(shape: Shape, labels: list[Label]) -> list[Label]:
    """The last of `labels`, as many as `shape` has dims."""
    return labels[max(len(labels) - len(shape), 0) :]


def along(op: Signature, dims: Container[int], linear: Linear = ()) -> Rule:
    """The rule of an op that works along `dims`, whose sizes it may change, and treats the others alike."""
    inputs, outputs = (
        [[None if dim in dims else dim for dim in range(len(shape))] for shape in side]
        for side in (op.inputs, op.outputs)
    )
    return op.rule((inputs, outputs), linear=linear)
