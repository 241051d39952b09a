"""Runs a convolution, a pooling or a resampling on each rank's window.

The operands' windows come from `dist.halo`, and are stacked along a leading dim for each split one.
An `aten.map` runs the op on each, and `dist.halo_sum` adds the results' windows back together.
"""

import math
from collections.abc import Mapping

from xdsl.ir import Block, SSAValue

from shardir.dialects.aten.formulas import Term
from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attrs
from shardir.dialects.dist.halo_moves import Run
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of, tensor_type
from shardir.dialects.sizes import Size
from shardir.passes.halos.builder import HaloBuilder
from shardir.passes.halos.geometry import Cut, Role, Sliding, Window
from shardir.passes.halos.pooling import converted_indices, with_true_counts


class WindowedOp:
    """Emits one op by windows. `cuts` says how the ranks share each of the builder's split dims."""

    def __init__(self, b: HaloBuilder, sliding: Sliding, cuts: Mapping[int, Cut]) -> None:
        self.b = b
        self.sliding = sliding
        self.cuts = dict(sorted(cuts.items()))
        self.leading = tuple(math.prod(axis.size for axis in b.splits[dim]) for dim in self.cuts)

    def emit(self) -> list[SSAValue]:
        """Emits the op's replacement, and returns its results."""
        op = self.sliding.op
        roles = self.sliding.roles
        result_roles = roles[len(op.operands) :]
        operands = list(map(self._stacked, op.operands, roles))
        mapped = self.b.insert(MapOp.of(self._inner(), operands, self.leading))
        return list(map(self._joined, mapped.results, result_roles, op.results))

    def _inner(self) -> AtenOp:
        """Returns the op for one window, in no block."""
        op = self.sliding.op
        tensors = zip(map(tensor_of, (*op.operands, *op.results)), self.sliding.roles, strict=True)
        types = [tensor_type(self._own_shape(x.shape, role), x.dtype) for x, role in tensors]
        arguments: dict[str, list[Size]] = {}
        for dim, cut in self.cuts.items():
            for name, entry in cut.arguments.items():
                entries = arguments.setdefault(name, self.sliding.listed(name, (0,)))
                entries[dim - self.sliding.dims.start] = entry
        count = len(op.operands)
        return op.create(
            operands=Block(arg_types=types[:count]).args,
            result_types=types[count:],
            attributes=op.attributes | to_attrs(arguments),
        )

    def _windows(self, role: Role) -> dict[int, Window]:
        if role is Role.WEIGHT:
            return {}
        return {
            dim: cut.input if role is Role.INPUT else cut.output for dim, cut in self.cuts.items()
        }

    def _own_shape(self, shape: Shape, role: Role) -> Shape:
        own = {dim: each.length + 2 * each.margin for dim, each in self._windows(role).items()}
        return tuple(own.get(dim, size) for dim, size in enumerate(shape))

    def _stacked(self, value: SSAValue, role: Role) -> SSAValue:
        """Emits all ranks' windows on an operand, along the leading dims."""
        b = self.b
        if role is Role.WEIGHT:
            return b.aten("view", value, shape=(*[1] * len(self.leading), *_shape(value)))
        if role is Role.OUTPUT:
            value = with_true_counts(b, self.sliding, self.cuts, value)
        windows = self._windows(role)
        fill = {"fill": self.sliding.kind.fill} if self.sliding.kind.fill else {}
        for (dim, window), ranks in zip(windows.items(), self.leading, strict=True):
            if not _is_the_shards(window, ranks, _shape(value)[dim]):
                length = ranks * window.length
                value = b.halo([value], dim, window.runs, length, stride=window.stride, **fill)
        stacked = self._with_margins(self._ranks_first(value, windows), windows, 1)
        if role is Role.INDICES:
            return converted_indices(b, self.sliding, self.cuts, stacked, to_windows=True)
        return stacked

    def _joined(self, stacked: SSAValue, role: Role, like: SSAValue) -> SSAValue:
        """Emits the result that all ranks' windows make together."""
        b = self.b
        if role is Role.WEIGHT:
            return Term(b, stacked).sum(range(len(self.leading))).like(like)
        if role is Role.INDICES:
            stacked = converted_indices(b, self.sliding, self.cuts, stacked, to_windows=False)
        windows = self._windows(role)
        value = self._ranks_within(self._with_margins(stacked, windows, -1))
        for (dim, window), ranks in zip(windows.items(), self.leading, strict=True):
            size = _shape(like)[dim]
            if not _is_the_shards(window, ranks, size):
                value = b.halo_sum(value, dim, window.runs, size, stride=window.stride)
        return with_true_counts(b, self.sliding, self.cuts, value) if role is Role.OUTPUT else value

    @property
    def _order(self) -> list[int]:
        """The permutation that brings the ranks first, once each split dim is (ranks, window)."""
        of_ranks = [dim + earlier for earlier, dim in enumerate(self.cuts)]
        every = range(self.sliding.rank + len(of_ranks))
        return [*of_ranks, *(dim for dim in every if dim not in of_ranks)]

    def _ranks_first(self, value: SSAValue, windows: Mapping[int, Window]) -> SSAValue:
        ranks = dict(zip(self.cuts, self.leading, strict=True))
        apart: list[Size] = []
        for dim, size in enumerate(_shape(value)):
            apart += (ranks[dim], windows[dim].length) if dim in ranks else (size,)
        return self._permuted(self.b.aten("view", value, shape=tuple(apart)), self._order)

    def _ranks_within(self, stacked: SSAValue) -> SSAValue:
        """Undoes `_ranks_first`."""
        ranks = dict(zip(self.cuts, self.leading, strict=True))
        own = _shape(stacked)[len(ranks) :]
        apart = self._permuted(stacked, [self._order.index(dim) for dim in sorted(self._order)])
        shape = tuple(size * ranks.get(dim, 1) for dim, size in enumerate(own))
        return self.b.aten("view", apart, shape=shape)

    def _permuted(self, value: SSAValue, dims: list[int]) -> SSAValue:
        shape = tuple(_shape(value)[dim] for dim in dims)
        return self.b.aten("permute", value, shape=shape, dims=dims)

    def _with_margins(
        self, stacked: SSAValue, windows: Mapping[int, Window], sign: int
    ) -> SSAValue:
        """Pads stacked windows with zeros for their margins, or with the `sign` -1 cuts those off."""
        shape = _shape(stacked)
        by_dim = {len(self.leading) + dim: sign * each.margin for dim, each in windows.items()}
        amounts = [by_dim.get(dim, 0) for dim in range(len(shape))]
        if not any(amounts):
            return stacked
        resized = tuple(size + 2 * amount for size, amount in zip(shape, amounts, strict=True))
        pad = [amount for amount in reversed(amounts) for _ in range(2)]
        return self.b.aten("constant_pad_nd", stacked, shape=resized, pad=pad)


def _is_the_shards(window: Window, ranks: int, size: Size) -> bool:
    """Returns whether each rank's window is just its shard, so that nothing needs to move."""
    is_even = window.stride == window.length and ranks * window.length == size
    return is_even and window.runs == [Run(0, 0, size)]


def _shape(value: SSAValue) -> Shape:
    return tensor_of(value).shape
