"""The builder that emits halos while `propagate` is still laying out the ops around them."""

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.dims import Axes, Factor
from shardir.dialects.dist.halo import HaloOp, HaloSumOp
from shardir.dialects.dist.halo_moves import Run
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import tensor_of, tensor_type
from shardir.dialects.sizes import Size

Splits = Mapping[int, Axes]
"""The dims that are to stay split, each with its axes."""


class HaloBuilder(Builder):
    """Emits the replacement of `op`, in which the dims `splits` are always cut into blocks.

    `decide` lays out a new op, and `layout_of` then tells the layouts of its results.
    """

    def __init__(
        self,
        op: Operation,
        splits: Splits,
        decide: Callable[[Operation], None],
        layout_of: Callable[[SSAValue], Layout],
    ) -> None:
        super().__init__(op)
        self.splits = splits
        self._decide = decide
        self._layout_of = layout_of
        self._decided = 0

    def layout_of(self, value: SSAValue) -> Layout:
        """Returns the layout of a value, which may be the result of an op that was just emitted."""
        for op in self.emitted[self._decided :]:
            self._decided += 1
            self._decide(op)
        return self._layout_of(value)

    def halo(
        self,
        sources: Sequence[SSAValue],
        dim: int,
        runs: Sequence[Run],
        length: Size,
        **args: object,
    ) -> SSAValue:
        """Emits a `dist.halo` whose result has `length` in `dim`."""
        finest = max(map(self.layout_of, sources), key=lambda layout: len(layout.split_axes))
        layout = self._in_blocks(finest.with_partial(()), dim, length)
        type_ = tensor_type(layout.shape, tensor_of(sources[0]).dtype, layout)
        return self.insert(HaloOp.build(sources, [type_], dim=dim, runs=runs, **args)).result

    def halo_sum(
        self, windows: SSAValue, dim: int, runs: Sequence[Run], length: Size, **args: object
    ) -> SSAValue:
        """Emits a `dist.halo_sum` whose result has `length` in `dim`."""
        layout = self._in_blocks(self.layout_of(windows), dim, length)
        if layout.reduction != "sum":
            layout = layout.with_partial(())
        type_ = tensor_type(layout.shape, tensor_of(windows).dtype, layout)
        return self.insert(HaloSumOp.build([windows], [type_], dim=dim, runs=runs, **args)).result

    def _in_blocks(self, layout: Layout, dim: int, length: Size) -> Layout:
        """Returns `layout` with a new length in `dim`, and with the splits that must stay."""
        layout = layout.without(axis for axes in self.splits.values() for axis in axes)
        dims = list(layout.dims)
        for index in {dim, *self.splits}:
            size = length if index == dim else layout.shape[index]
            dims[index] = (Factor(size, self.splits.get(index, ())),)
        return layout.with_dims(dims)
