"""`dist.halo` and `dist.halo_sum`, which pass only the edges of shards between ranks.

Both work along one dim, which the same axes cut into blocks in every tensor. Their `runs` describe a
line: stretches of tensors and of a constant, end to end. Each rank has a window on that line.
"""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import ArrayAttr
from xdsl.irdl import attr_def, operand_def, opt_attr_def, result_def, var_operand_def

from shardir.dialects.base import declared_op
from shardir.dialects.constraints import Expect, integer, list_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.halo_moves import FILL, Line, Run, most_sent
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.ring import in_blocks
from shardir.dialects.dist.types import TENSOR, layout_of, tensor_of
from shardir.dialects.sizes import Expr, Size, Values, estimate, evaluate, is_static, symbols_in
from shardir.support.errors import ShardirError

_CHECKED_LATER = Expect("any attribute", lambda _: True)


class HaloBase(ExchangeOp):
    """What the two ops share. Each is the other's transpose."""

    dim_attr = attr_def(integer("dim"), attr_name="dim")
    runs_attr = attr_def(list_of(ArrayAttr, "a list of lists for 'runs'"), attr_name="runs")
    stride_attr = opt_attr_def(_CHECKED_LATER, attr_name="stride")

    REACHES_ALL: ClassVar[bool] = False
    SUMS: ClassVar[bool]
    """Whether the windows are the operand, and not the result."""

    @property
    def runs(self) -> tuple[Run, ...]:
        return tuple(Run(*run) for run in self.arg("runs"))

    @property
    def split_axes(self) -> Axes:
        """The axes that cut the dim, whether or not anything crosses them."""
        return algebra.axes_of(self._result_layout.dims[self.arg("dim")])

    @property
    def sizes(self) -> list[object]:
        """All that `line` depends on, which may have symbols."""
        return [self.arg("runs"), self.arg("stride"), self._lengths]

    def line(self, values: Values | None = None) -> Line:
        """Returns the line where the symbols have `values`, by default their examples."""

        def fixed(size: Size) -> int:
            return estimate(size) if values is None else evaluate(size, values)

        runs = tuple(Run(*map(fixed, run)) for run in self.runs)
        stride = self.arg("stride")
        lengths = list(map(fixed, self._lengths))
        windows = lengths.pop(0 if self.SUMS else -1)
        return Line(
            runs,
            None if stride is None else fixed(stride),
            self.split_axes,
            windows,
            tuple(lengths),
        )

    @property
    def axes(self) -> Axes:
        stays = not symbols_in(self.sizes) and not most_sent(self.line(), by_readers=self.SUMS)
        return () if stays else self.split_axes

    @property
    def sent_bytes(self) -> int:
        result = tensor_of(self.global_types[-1])
        one_index = self._result_layout.with_dim(self.arg("dim"), algebra.whole(1))
        return (
            most_sent(self.line(), by_readers=self.SUMS) * result._replace(layout=one_index).bytes
        )

    def operand_layouts(self) -> tuple[Layout, ...]:
        result = self._result_layout
        return tuple(in_blocks(result, self.arg("dim"), length) for length in self._lengths[:-1])

    def check(self) -> None:
        self._check_types()
        self._check_runs()
        super().check()

    @property
    def _result_layout(self) -> Layout:
        return layout_of(self.global_types[-1])

    @property
    def _lengths(self) -> list[Size]:
        """The size of the dim in each operand, and then in the result."""
        return [tensor_of(type_).shape[self.arg("dim")] for type_ in self.global_types]

    def _check_types(self) -> None:
        dim = self.arg("dim")
        tensors = list(map(tensor_of, self.global_types))
        if len(tensors) < 2 or not all(0 <= dim < len(tensor.shape) for tensor in tensors):
            raise ShardirError("expected an operand, and that 'dim' is a dim of every tensor")
        rests = {(shape[:dim], shape[dim + 1 :], dtype) for shape, dtype, _ in tensors}
        if len(rests) > 1 or 0 in self._lengths:
            raise ShardirError(
                "the tensors may differ only in the size of 'dim', which cannot be 0"
            )
        result = tensors[-1].layout
        if result is None or len(result.dims[dim]) > 1:
            raise ShardirError("the result needs a layout, in which 'dim' is whole or in blocks")
        if result.partial and (result.reduction != "sum" or self.arg("fill")):
            raise ShardirError("only a pending sum can pass through, and only with a fill of 0")

    def _check_runs(self) -> None:
        runs = self.arg("runs")
        numbers = [self.arg("stride", 0), *(number for run in runs for number in run)]
        are_sizes = all(type(number) is int or isinstance(number, Expr) for number in numbers)
        if not are_sizes or any(len(run) != 4 or not is_static((run[0], run[3])) for run in runs):
            raise ShardirError("'stride' is a size, and a run is [source, start, length, step]")
        line = self.line()
        if (line.stride or 0) < 0:
            raise ShardirError("'stride' cannot be negative")
        for run in line.runs:
            if not _fits(run, line.sources):
                raise ShardirError(f"the run {list(run)} does not lie within its source")


@declared_op
class HaloOp(HaloBase):
    """Gives each rank its window on a line that is made of the operands.

        %y = dist.halo(%x) {dim = 0, runs = [[-1, 0, 1, 0], [0, 0, 8, 1]], stride = 4} : 12 rows

    Here the line is one row of `fill` and then the 8 rows of `%x`, and `fill` goes on after its end.
    Each of two ranks gets 6 rows, from row `4 * rank` of the line. Without `stride` the windows lie
    back to back, so the result is the line itself.
    """

    name = "dist.halo"

    inputs = var_operand_def(TENSOR)
    result = result_def(TENSOR)
    fill_attr = opt_attr_def(_CHECKED_LATER, attr_name="fill")

    SUMS: ClassVar[bool] = False

    def check(self) -> None:
        if not isinstance(self.arg("fill", 0), int | float):
            raise ShardirError("'fill' must be a number")
        super().check()


@declared_op
class HaloSumOp(HaloBase):
    """Adds each rank's window into the places that `dist.halo` would have read it from.

    The runs refer to the result, which starts as zeros. What falls on a fill is dropped.
    """

    name = "dist.halo_sum"

    input = operand_def(TENSOR)
    result = result_def(TENSOR)

    SUMS: ClassVar[bool] = True


def _fits(run: Run, sources: Sequence[int]) -> bool:
    if run.length < 0 or run.step < -1 or not FILL <= run.source < len(sources):
        return False
    ends = (run.start, run.start + (run.length - 1) * run.step)
    return (
        run.source == FILL or not run.length or all(0 <= end < sources[run.source] for end in ends)
    )
