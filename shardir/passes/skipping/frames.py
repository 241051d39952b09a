"""A tensor's shape as its rows and its features, and the views that bring the rows to the front."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size
from shardir.passes.skipping.lines import Stretch


class Slot(Enum):
    """A factor of a shape whose size depends on the space that the tensor lies in."""

    EXAMPLES = auto()
    POSITIONS = auto()


class Extent(NamedTuple):
    """The sizes that a tensor has for its examples and its positions."""

    examples: Size
    positions: Size


class Frame(NamedTuple):
    """Each dim of a tensor, as a product of sizes and slots."""

    dims: tuple[tuple[Size | Slot, ...], ...]

    @staticmethod
    def of(shape: Shape, examples: Stretch | None, positions: Stretch | None) -> "Frame":
        slots = [(examples, Slot.EXAMPLES), (positions, Slot.POSITIONS)]
        if examples and positions and not examples.is_before(positions):
            slots.reverse()
        dims = []
        for dim, size in enumerate(shape):
            factors: list[Size | Slot] = []
            done = 1
            for stretch, slot in slots:
                if stretch and stretch.dim == dim:
                    factors += [stretch.outer // done, slot]
                    done = stretch.outer * stretch.size
            factors.append(size // done)
            dims.append(tuple(factor for factor in factors if factor != 1))
        return Frame(tuple(dims))

    def shape(self, extent: Extent) -> Shape:
        return tuple(math.prod(_sizes(factors, extent)) for factors in self.dims)

    def rows_first(self, b: AtenBuilder, value: SSAValue, extent: Extent, rows: Shape) -> SSAValue:
        """Emits a tensor of this frame as `[*rows, *features]`, by example and then position."""
        sizes = _sizes(self._factors, extent)
        value = _permuted(b, viewed(b, value, sizes), self._order)
        return viewed(b, value, (*rows, *self._features))

    def rows_back(self, b: AtenBuilder, value: SSAValue, extent: Extent) -> SSAValue:
        """Undoes `rows_first`, for a tensor that now has `extent`."""
        order = self._order
        sizes = _sizes([self._factors[index] for index in order], extent)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return viewed(b, _permuted(b, viewed(b, value, sizes), inverse), self.shape(extent))

    @property
    def _factors(self) -> list[Size | Slot]:
        return [factor for factors in self.dims for factor in factors]

    @property
    def _features(self) -> list[Size]:
        return [factor for factor in self._factors if not isinstance(factor, Slot)]

    @property
    def _order(self) -> list[int]:
        factors = self._factors
        slots = [factors.index(slot) for slot in Slot if slot in factors]
        return slots + [index for index in range(len(factors)) if index not in slots]


def viewed(b: AtenBuilder, value: SSAValue, shape: Sequence[Size]) -> SSAValue:
    """Returns `value` in `shape`. A view that `b` has only just emitted is replaced, not viewed."""
    if b.emitted and value.owner is b.emitted[-1] and b.emitted[-1].name == "aten.view":
        value = b.emitted[-1].operands[0]
    if tensor_of(value).shape == tuple(shape):
        return value
    return b.aten("view", value, shape=tuple(shape))


def _permuted(b: AtenBuilder, value: SSAValue, dims: list[int]) -> SSAValue:
    if dims == sorted(dims):
        return value
    shape = tensor_of(value).shape
    return b.aten("permute", value, shape=tuple(shape[dim] for dim in dims), dims=dims)


def _sizes(factors: Sequence[Size | Slot], extent: Extent) -> list[Size]:
    by_slot = {Slot.EXAMPLES: extent.examples, Slot.POSITIONS: extent.positions}
    return [by_slot[factor] if isinstance(factor, Slot) else factor for factor in factors]
