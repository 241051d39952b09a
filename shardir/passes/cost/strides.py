"""Strides as torch's kernels give them. The IR has none, but they decide where a reshape or a kernel copies."""

from collections.abc import Sequence

from shardir.dialects.aten.op import AtenOp

Sizes = tuple[int, ...]


def dense_strides(shape: Sizes, order: Sequence[int] | None = None) -> Sizes:
    """Of a new tensor whose dims lie in `order`, major first. By default it is contiguous."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def order_of(strides: Sizes) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_contiguous(shape: Sizes, strides: Sizes) -> bool:
    expected = dense_strides(shape)
    return strides == expected or all(a == b or size == 1 for a, b, size in zip(strides, expected, shape, strict=True))


def view_strides(op: AtenOp, source: Sizes, strides: Sizes, target: Sizes) -> Sizes | None:
    """Of a view's result, or None if it is a reshape that must copy."""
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


def _reshaped(source: Sizes, strides: Sizes, target: Sizes) -> Sizes | None:
    """Each new dim must lie within a run of old ones that is evenly spaced in memory."""
    if 0 in source or is_contiguous(source, strides):
        return dense_strides(target)
    runs: list[tuple[int, int]] = []  # the elements and the stride of each, minor first
    for size, stride in reversed([pair for pair in zip(source, strides, strict=True) if pair[0] != 1]):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    found: list[int] = []
    for size in reversed(target):
        left, stride = runs[0] if runs else (1, 1)
        if left % size:
            return None
        found.append(stride)
        runs[:1] = [(left // size, stride * size)] if left != size else []
    return tuple(reversed(found))
