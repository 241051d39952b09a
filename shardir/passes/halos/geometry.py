"""The windows of its input and of its output on which one rank runs a convolution or the like.

A gradient's op has the windows of the op that it differentiates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.halo_moves import Run
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size, chunk, estimate
from shardir.passes.halos.shifts import padded

_MAX_SCALE = 32
"""Beyond this, torch's float arithmetic on indices may round a window otherwise than the whole."""


class Role(Enum):
    """What a tensor is to the forward op, or what it is the gradient of."""

    INPUT = auto()
    OUTPUT = auto()
    INDICES = auto()
    """Shaped as the output, and holds positions in the input."""
    WEIGHT = auto()


class Window(NamedTuple):
    """The rank at position `i` has `length` indices of a line, from `i * stride` on."""

    runs: list[Run]
    stride: Size
    length: Size
    margin: int = 0
    """The rank computes this many more on each side, which are of no use."""


class Cut(NamedTuple):
    """How the ranks share one dim of an op."""

    input: Window
    output: Window
    arguments: dict[str, Size]
    """This dim's entry in each of the op's arguments that differs for a window."""


class Sliding:
    """An op that works on neighbours along the last `count` dims."""

    def __init__(self, op: AtenOp, kind: Kind) -> None:
        self.op = op
        self.kind = kind
        tensors = (*op.operands, *op.results)
        results = kind.results
        if mask := op.arg("output_mask"):
            results = tuple(role for role, wanted in zip(results, mask, strict=True) if wanted)
        self.roles = (*kind.operands[: len(op.operands)], *results)
        """The role of each operand, and then of each result."""
        self.shapes = {
            role: tensor_of(value).shape
            for role, value in reversed(list(zip(self.roles, tensors, strict=True)))
        }
        """The shape of the first tensor with each role."""
        self.rank = len(self.shapes[Role.INPUT])
        self.count = kind.spatial_dims or self.rank - 2

    @property
    def dims(self) -> range:
        return range(self.rank - self.count, self.rank)

    def sizes(self, dim: int) -> tuple[Size, Size]:
        """Returns the size of a dim in the input and in the output."""
        return self.shapes[Role.INPUT][dim], self.shapes[Role.OUTPUT][dim]

    def listed(self, name: str, default: Shape = ()) -> list[Size]:
        """Returns an argument with an entry for each of `dims`, where torch takes one for all."""
        given = list(self.op.arg(name) or default)
        return given * self.count if len(given) == 1 else given

    def entry(self, name: str, dim: int, default: Shape = ()) -> Size:
        return self.listed(name, default)[dim - self.dims.start]

    def pooling(self, dim: int) -> tuple[int, int, int]:
        """Returns a pooling's kernel size, stride and padding along a dim."""
        kernel = self.entry("kernel_size", dim)
        return kernel, self.entry("stride", dim, (kernel,)), self.entry("padding", dim, (0,))

    def cut(self, dim: int, ranks: int) -> Cut | None:
        """Returns how `ranks` ranks share a dim, or None if their windows would not be alike."""
        return self.kind.cut(self, dim, ranks)


class Kind(NamedTuple):
    """What the ops of one name have in common."""

    cut: Callable[[Sliding, int, int], Cut | None]
    spatial_dims: int | None
    """How many dims it slides along, or None for all but the first two."""
    operands: tuple[Role, ...]
    results: tuple[Role, ...]
    fill: float = 0
    """What its padding is."""


def _strided(
    wide: Size, narrow: Size, ranks: int, reach: Size, stride: Size, padding: Size
) -> tuple[Window, Window]:
    """Returns the windows on two dims, where each index of `narrow` meets `reach` of `wide`."""
    own = chunk(narrow, ranks, 0)
    line = padded(wide, padding, 0, "constant")
    return Window(line, own * stride, (own - 1) * stride + reach), _plain(narrow, own)


def _plain(size: Size, own: Size) -> Window:
    return Window([Run(0, 0, size)], own, own)


def _convolution(op: Sliding, dim: int, ranks: int) -> Cut:
    reach = op.entry("dilation", dim) * (op.shapes[Role.WEIGHT][dim] - 1) + 1
    geometry = ranks, reach, op.entry("stride", dim), op.entry("padding", dim)
    before, after = op.sizes(dim)
    if op.op.arg("transposed"):
        output, input_ = _strided(after, before, *geometry)
        return Cut(input_, output, {"padding": 0, "output_padding": 0})
    return Cut(*_strided(before, after, *geometry), {"padding": 0})


def _pooling(op: Sliding, dim: int, ranks: int) -> Cut | None:
    kernel, stride, padding = op.pooling(dim)
    dilation = op.entry("dilation", dim, (1,))
    if dilation > 1 and padding:  # which index wins among infinities would then differ
        return None
    reach = dilation * (kernel - 1) + 1
    return Cut(*_strided(*op.sizes(dim), ranks, reach, stride, padding), {"padding": 0})


def _adaptive(op: Sliding, dim: int, ranks: int) -> Cut | None:
    before, after = op.sizes(dim)
    if not (kernel := _ratio(before, after)):
        return None
    input_, output = _strided(before, after, ranks, kernel, kernel, 0)
    is_forward = "output_size" in op.op.attributes
    return Cut(input_, output, {"output_size": output.length} if is_forward else {})


def _resampling(reach: int) -> Callable[[Sliding, int, int], Cut | None]:
    """Returns the cut of an enlargement in which a result reads `reach` neighbours on each side."""

    def cut(op: Sliding, dim: int, ranks: int) -> Cut | None:
        before, after = op.sizes(dim)
        scale = _ratio(after, before)
        name = "scales" if op.count == 1 else f"scales_{'dhw'[dim - op.rank]}"
        is_regular = op.op.arg(name) in (None, scale) and not op.op.arg("align_corners")
        if not 0 < scale <= _MAX_SCALE or not is_regular:
            return None
        own = chunk(before, ranks, 0)
        input_ = Window(padded(before, reach, reach, "replication"), own, own + 2 * reach)
        output = _plain(after, own * scale)._replace(margin=reach * scale)
        return Cut(input_, output, {"output_size": input_.length * scale})

    return cut


def _ratio(larger: Size, smaller: Size) -> int:
    """Returns the whole number that one size is times the other, or 0 if there is none."""
    ratio = estimate(larger) // estimate(smaller)
    return ratio if larger == ratio * smaller else 0


def _kinds() -> dict[str, Kind]:
    x, y, indices, w = Role.INPUT, Role.OUTPUT, Role.INDICES, Role.WEIGHT
    kinds = {
        "convolution": Kind(_convolution, None, (x, w, w), (y,)),
        "convolution_backward": Kind(_convolution, None, (y, x, w), (x, w, w)),
    }

    def add(name: str, cut: Callable[[Sliding, int, int], Cut | None], count: int) -> None:
        kinds[name] = Kind(cut, count, (x,), (y,))
        kinds[f"{name}_backward"] = Kind(cut, count, (y, x), (x,))

    for count in (2, 3):
        add(f"avg_pool{count}d", _pooling, count)
        add(f"_adaptive_avg_pool{count}d", _adaptive, count)
        name = f"max_pool{count}d_with_indices"
        kinds[name] = Kind(_pooling, count, (x,), (y, indices), -math.inf)
        kinds[f"{name}_backward"] = Kind(_pooling, count, (y, x, indices), (x,))
    for count, linear in {1: "linear", 2: "bilinear", 3: "trilinear"}.items():
        add(f"upsample_nearest{count}d", _resampling(0), count)
        add(f"_upsample_nearest_exact{count}d", _resampling(0), count)
        add(f"upsample_{linear}{count}d", _resampling(1), count)
    add("upsample_bicubic2d", _resampling(2), 2)
    return {f"aten.{name}": kind for name, kind in kinds.items()}


KINDS = _kinds()
