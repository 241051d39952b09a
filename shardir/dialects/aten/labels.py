"""Helpers that label the dims of tensors, which many rules share.

Where a dim needs no name, its label is its position.
"""

from collections.abc import Container, Mapping
from itertools import zip_longest

from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Linear, Rule, Signature


def dims_of(shape: Shape, changed: Mapping[int, Label] | None = None) -> list[Label]:
    """Returns each dim's position as its label, except for the dims that are `changed`."""
    return [(changed or {}).get(dim, dim) for dim in range(len(shape))]


def broadcast(*shapes: Shape) -> Shape:
    """Returns the shape that `shapes` broadcast to. It does not check that they can."""
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    sizes = [next((size for size in column if size != 1), 1) for column in columns]
    return tuple(reversed(sizes))


def broadcast_to(shape: Shape, labels: list[Label]) -> list[Label]:
    """Returns the labels of a tensor that broadcasts to `labels`: the last, one for each dim."""
    return labels[max(len(labels) - len(shape), 0) :]


def along(op: Signature, dims: Container[int], linear: Linear = ()) -> Rule:
    """Returns the rule of an op that works along `dims`, and may change their sizes.

    Those stay whole, and the other dims are shared by all its tensors.
    """

    def labels(shape: Shape) -> list[Label]:
        return [None if dim in dims else dim for dim in range(len(shape))]

    inputs = [labels(shape) for shape in op.inputs]
    outputs = [labels(shape) for shape in op.outputs]
    return op.rule((inputs, outputs), linear=linear)
