"""Moves a slice of tokens, as in `logits[:, :-1]`, to before the matmul that makes the logits.

Neither tiles nor a split over `cp` can pass the slice, since it shifts the rows against each other.
The rows that it drops are never read, and their gradient is zero, so the ops around it may as well
not have them.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.tiles import Rows
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, with_layout
from shardir.dialects.module import values_of
from shardir.dialects.sizes import Size
from shardir.passes.cost.compute import is_product
from shardir.passes.pipelining.membership import in_each_microbatch
from shardir.passes.tiling.rows import (
    Cut,
    neighbours,
    results_with_rows,
    rows_by_tensor,
    tensors_of,
    whole_cut_of,
)

_SLICE = "aten.slice"
_PAD = "aten.slice_backward"


class _Kept(NamedTuple):
    """The rows that a slice keeps."""

    start: Size
    length: Size


def trim_sliced_rows(step: FuncOp) -> None:
    """Moves each slice of rows that can move without a change to the results."""
    ops = in_each_microbatch(step)
    rewritable = set(ops)
    for op in ops:
        is_erased = op.parent is None
        if is_erased or (found := _as_slice(op)) is None:
            continue
        value, rows, kept = found
        trim = _Trim(kept, rewritable)
        if rows.parts(layout_of(value)) and trim.grow(value, rows) and trim.is_exact(ops):
            trim.apply()


def trim_before_propagation(step: FuncOp, mesh: Mesh) -> None:
    """Runs `trim_sliced_rows` on a step in which only inputs and state have layouts yet.

    Meanwhile every tensor counts as replicated, as on one device. A step with other layouts is left
    alone.
    """
    written = {value: layout for value in values_of(step) if (layout := tensor_of(value).layout)}
    if any(isinstance(value, OpResult) and not isinstance(value.op, LoadOp) for value in written):
        return
    for value in values_of(step):
        set_type(value, with_layout(value, Layout.replicated(mesh, tensor_of(value).shape)))
    trim_sliced_rows(step)
    for value in values_of(step):
        set_type(value, with_layout(value, written.get(value)))


def _as_slice(op: Operation) -> tuple[SSAValue, Rows, _Kept] | None:
    """Matches a slice of rows or its gradient. Returns the long value, its rows and those kept."""
    if not isinstance(op, AtenOp) or op.name not in (_SLICE, _PAD) or op.arg("step", 1) != 1:
        return None
    long, short = tensors_of(op) if op.name == _SLICE else reversed(tensors_of(op))
    shape = tensor_of(long).shape
    start = 0 if op.arg("start") is None else op.arg("start")
    dim = op.arg("dim", 0) % len(shape)
    slices_features = dim == len(shape) - 1
    counts_from_end = isinstance(start, int) and start < 0
    if slices_features or counts_from_end or 0 in tensor_of(short).shape:
        return None
    return long, Rows(dim, 1, shape[dim]), _Kept(start, tensor_of(short).shape[dim])


class _Trim:
    """The move of one slice: `grow` finds the ops, `is_exact` checks them, and `apply` rewrites."""

    def __init__(self, kept: _Kept, rewritable: Container[Operation]) -> None:
        self.kept = kept
        self.rewritable = rewritable
        self.inner: dict[SSAValue, Rows] = {}
        """The values that lose the rows."""
        self.cuts: dict[Operation, Cut] = {}
        """The ops that will run on the kept rows only."""
        self.slices: dict[Operation, None] = {}
        """The slice and its gradient, which will go. The dict serves as an ordered set."""

    def grow(self, first: SSAValue, rows: Rows) -> bool:
        """Follows the rows up to the products, and returns whether no op on the way mixes them."""
        self.inner[first] = rows
        pending = [first]
        while pending:
            value = pending.pop()
            if not isinstance(value, OpResult):
                return False
            rows = self.inner[value]
            for op, position in neighbours(value):
                if _as_slice(op) == (value, rows, self.kept):
                    self.slices[op] = None
                    continue
                cut = whole_cut_of(op, position, rows) if op in self.rewritable else None
                if cut is None or self.cuts.setdefault(op, cut) != cut:
                    return False
                pending += self._add_tensors(op)
        return any(map(is_product, self.cuts))

    def _add_tensors(self, op: Operation) -> list[SSAValue]:
        """Marks the tensors of `op` that lose the rows too, and returns those that are new.

        They are its widest ones, and its results unless it is a product.
        """
        with_rows = rows_by_tensor(op, self.cuts[op])
        widest = max(layout_of(value).largest_shard for value in with_rows)
        new = {
            value: rows
            for value, rows in with_rows.items()
            if value not in self.inner and isinstance(value, OpResult)
            if layout_of(value).largest_shard == widest or (value.op is op and not is_product(op))
        }
        self.inner |= new
        return list(new)

    def is_exact(self, ops: Sequence[Operation]) -> bool:
        """Returns whether each result that is read elsewhere gets nothing from the dropped rows."""
        zero_when_dropped = {op.results[0] for op in self.slices if op.name == _PAD}
        for op in (op for op in ops if op in self.cuts):
            zeros = {index for index, value in enumerate(op.operands) if value in zero_when_dropped}
            if zeros and _keeps_zeros(op, zeros):
                zero_when_dropped.update(result for result in op.results if result in self.inner)
            elif any(result not in self.inner for result in op.results):
                return False
        return True

    def apply(self) -> None:
        """Slices what enters the ops, pads what leaves them, and erases the old slices."""
        for op, cut in self.cuts.items():
            op.operands = [
                self._sliced(value, rows, op) if rows and value not in self.inner else value
                for value, rows in zip(op.operands, cut, strict=False)
            ]
        for op, cut in self.cuts.items():
            for result, rows in results_with_rows(op, cut):
                if rows and result not in self.inner:
                    self._pad(result, rows)
        for value, rows in self.inner.items():
            set_type(value, rows.resized(value.type, self.kept.length))
        for op in self.slices:
            erase(op, op.operands)

    def _sliced(self, value: SSAValue, rows: Rows, user: Operation) -> SSAValue:
        b = Builder(user)
        short = rows.resized(value.type, self.kept.length)
        unfolded = b.op("view", [value], [rows.unfolded(value.type, rows.size)])
        kept_type = rows.unfolded(value.type, self.kept.length)
        part = b.op("slice", unfolded, [kept_type], **self._bounds(rows))
        return b.op("view", part, [short])[0]

    def _pad(self, value: SSAValue, rows: Rows) -> None:
        """Shortens a result to the kept rows, and gives its users a copy that zeros fill up."""
        b = Builder.after(value)
        uses = list(value.uses)
        long = value.type
        unfolded = b.op("view", [value], [rows.unfolded(value.type, self.kept.length)])
        padded_type = rows.unfolded(value.type, rows.size)
        padded = b.op("slice_backward", unfolded, [padded_type], **self._bounds(rows))
        (restored,) = b.op("view", padded, [long])
        set_type(value, rows.resized(long, self.kept.length))
        for use in uses:
            use.operation.operands[use.index] = restored

    def _bounds(self, rows: Rows) -> dict[str, Size]:
        """Returns a slice's arguments for the unfolded view, where the rows follow `rows.dim`."""
        start, length = self.kept
        return {"dim": rows.dim + 1, "start": start, "end": start + length, "step": 1}


def _keeps_zeros(op: Operation, zeros: set[int]) -> bool:
    """Returns whether a row of the results is zero if it is so in the operands at `zeros`."""
    # The only op here that is not ATen's is a reshard, and like a cast it keeps a zero.
    if not isinstance(op, AtenOp) or op.name == "aten.to":
        return True
    return any(group <= zeros for group in op.rule.linear)
