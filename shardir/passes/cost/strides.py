"""Works out strides as torch's kernels give them.

The IR has no strides, but they decide where a reshape or a kernel copies, and so the peak memory.
"""

import math
from collections.abc import Sequence

from shardir.dialects.aten.op import AtenOp

FixedShape = tuple[int, ...]
Strides = tuple[int, ...]


def dense_strides(shape: FixedShape, order: Sequence[int] | None = None) -> Strides:
    """Returns the strides of a new tensor whose dims lie in `order`, major first.

    By default the tensor is contiguous.
    """
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def order_of(strides: Strides) -> list[int]:
    """Returns the dims in the order in which they lie in memory, major first."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_contiguous(shape: FixedShape, strides: Strides) -> bool:
    expected = dense_strides(shape)
    if strides == expected:
        return True
    dims = zip(strides, expected, shape, strict=True)
    return all(stride == wanted or size == 1 for stride, wanted, size in dims)


def view_strides(
    op: AtenOp, source: FixedShape, strides: Strides, target: FixedShape
) -> Strides | None:
    """Returns the strides of a view's result, or None if it is a reshape that must copy."""
    if op.name == "aten.permute":
        return tuple(strides[dim] for dim in op.arg("dims"))
    if op.name == "aten.expand":
        kept = (stride if size != 1 else 0 for size, stride in zip(source, strides, strict=True))
        return (*[0] * (len(target) - len(source)), *kept)
    if op.name == "aten.view":
        return _reshaped(source, strides, target)
    if op.name == "aten.select" and len(target) + 1 == len(source):
        dim = op.arg("dim") % len(source)
        return strides[:dim] + strides[dim + 1 :]
    return strides if len(source) == len(target) else dense_strides(target)


def _reshaped(source: FixedShape, strides: Strides, target: FixedShape) -> Strides | None:
    """Returns a reshape's strides. Each new dim must lie within one evenly spaced run."""
    if 0 in source or is_contiguous(source, strides):
        return dense_strides(target)
    runs = _even_runs(source, strides)
    found: list[int] = []
    for size in reversed(target):
        left, stride = runs.pop(0) if runs else (1, 1)
        if left % size:
            return None
        found.append(stride)
        if left != size:
            runs.insert(0, (left // size, stride * size))
    return tuple(reversed(found))


def _even_runs(shape: FixedShape, strides: Strides) -> list[tuple[int, int]]:
    """Merges dims that are evenly spaced together. Returns sizes and strides, minor first."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if runs and stride == math.prod(runs[-1]):
            minor_size, minor_stride = runs.pop()
            runs.append((minor_size * size, minor_stride))
        else:
            runs.append((size, stride))
    return runs
