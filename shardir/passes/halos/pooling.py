"""What a pooling by windows gets wrong at first: the maxima's positions, and the averages' counts."""

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue

from shardir.dialects.aten.formulas import Term
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size
from shardir.passes.halos.geometry import Cut, Role, Sliding


def converted_indices(
    b: Builder, pooling: Sliding, cuts: Mapping[int, Cut], stacked: SSAValue, *, to_windows: bool
) -> SSAValue:
    """Emits stacked flat positions in the whole input as those in each window, or the reverse.

    A position in the padding, or in a row past the output's end, becomes the nearest valid one.
    """
    indices = Term(b, stacked)
    whole = pooling.shapes[Role.INPUT]
    own = [cuts[dim].input.length if dim in cuts else size for dim, size in enumerate(whole)]
    source, target = (whole, own) if to_windows else (own, whole)
    last = max(cuts)
    inner = math.prod(whole[last + 1 :])  # the later dims are the same in both
    converted = indices.apply("remainder", inner)
    indices = indices.apply("floor_divide", inner)
    for dim in range(last, pooling.dims.start - 1, -1):
        position = indices
        if dim > pooling.dims.start:
            position = indices.apply("remainder", source[dim])
            indices = indices.apply("floor_divide", source[dim])
        if dim in cuts:
            starts = _window_starts(b, pooling, cuts, dim, indices.shape)
            position = position - starts if to_windows else position + starts
            position = position.apply("clamp", min=0, max=target[dim] - 1)
        converted = converted.apply("add", position, alpha=inner)
        inner = inner * target[dim]
    return converted.value


def with_true_counts(
    b: Builder, pooling: Sliding, cuts: Mapping[int, Cut], output: SSAValue
) -> SSAValue:
    """Rescales averages, or their gradient, that have counted padding which they should not."""
    op = pooling.op
    if "avg_pool" not in op.name or "adaptive" in op.name or op.arg("divisor_override"):
        return output
    scaled = Term(b, output)
    for dim in cuts:
        kernel, stride, padding = pooling.pooling(dim)
        counted = padding if op.arg("count_include_pad", True) else 0
        if counted == padding and not op.arg("ceil_mode"):
            continue
        size, length = pooling.sizes(dim)
        starts = _arange(b, length) * stride - padding
        stops = (starts + kernel).apply("clamp", max=size + counted)
        scaled = scaled.widened()
        counts = (stops - starts.apply("clamp", min=-counted)).to(tensor_of(scaled.value).dtype)
        scaled = scaled / (counts / kernel).view((length, *[1] * (pooling.rank - 1 - dim)))
    return scaled.like(output)


def _window_starts(
    b: Builder, pooling: Sliding, cuts: Mapping[int, Cut], dim: int, shape: tuple[Size, ...]
) -> Term:
    """Emits where each rank's window begins in a dim, shaped to broadcast against `shape`."""
    leading = list(cuts).index(dim)
    _, _, padding = pooling.pooling(dim)
    starts = _arange(b, shape[leading]) * cuts[dim].input.stride - padding
    return starts.view((shape[leading], *[1] * (len(shape) - 1 - leading)))


def _arange(b: Builder, length: Size) -> Term:
    return Term(b, b.aten("arange", shape=(length,), dtype="i64", start=0, end=length))
