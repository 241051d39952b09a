"""Moving a slice of wide rows, such as `logits[:, :-1]`, to the narrow side of the product that makes them.

Neither tiles nor a split over `cp` can pass the slice, since it shifts the rows against each other. The rows that it
drops are never read, and their gradient is zero, so the ops around it may as well not have them.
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
from shardir.passes.tiling.rows import Cut, cuts_of, neighbours, tensors_of

_SLICE, _PAD = "aten.slice", "aten.slice_backward"


class _Kept(NamedTuple):
    """The rows that a slice keeps."""

    start: Size
    length: Size


def trim_sliced_rows(step: FuncOp) -> None:
    ops = in_each_microbatch(step)
    free = set(ops)
    for op in ops:
        if op.parent is not None and (found := _as_slice(op)):
            value, rows, kept = found
            trim = _Trim(kept, free)
            if rows.parts(layout_of(value)) and trim.grow(value, rows) and trim.is_exact(ops):
                trim.apply()


def trim_before_propagation(step: FuncOp, mesh: Mesh) -> None:
    """The same where only inputs and state have layouts yet. It sees the step as one device runs it."""
    written = {value: layout for value in values_of(step) if (layout := tensor_of(value).layout)}
    if any(isinstance(value, OpResult) and not isinstance(value.op, LoadOp) for value in written):
        return
    for value in values_of(step):
        set_type(value, with_layout(value, Layout.replicated(mesh, tensor_of(value).shape)))
    trim_sliced_rows(step)
    for value in values_of(step):
        set_type(value, with_layout(value, written.get(value)))


def _as_slice(op: Operation) -> tuple[SSAValue, Rows, _Kept] | None:
    """For a slice or its gradient: the value that has all rows, and those that are kept."""
    if not isinstance(op, AtenOp) or op.name not in (_SLICE, _PAD) or op.arg("step", 1) != 1:
        return None
    long, short = tensors_of(op) if op.name == _SLICE else reversed(tensors_of(op))
    shape, start = tensor_of(long).shape, op.arg("start") or 0
    dim = op.arg("dim", 0) % len(shape)
    if dim == len(shape) - 1 or (isinstance(start, int) and start < 0) or 0 in tensor_of(short).shape:
        return None
    return long, Rows(dim, 1, shape[dim]), _Kept(start, tensor_of(short).shape[dim])


class _Trim:
    def __init__(self, kept: _Kept, free: Container[Operation]) -> None:
        self.kept, self.free = kept, free
        self.inner: dict[SSAValue, Rows] = {}
        """The values that lose the rows."""
        self.cuts: dict[Operation, Cut] = {}
        self.slices: dict[Operation, None] = {}

    def grow(self, first: SSAValue, rows: Rows) -> bool:
        """Follows the rows up to the products, and tells whether every op on the way treats each row on its own."""
        self.inner[first], pending = rows, [first]
        while pending:
            if not isinstance(value := pending.pop(), OpResult):
                return False
            rows = self.inner[value]
            for op, position in neighbours(value):
                if _as_slice(op) == (value, rows, self.kept):
                    self.slices[op] = None
                    continue
                cuts = cuts_of(op, position, rows) if op in self.free else []
                if len(cuts) != 1 or cuts[0][position] != rows or self.cuts.setdefault(op, cuts[0]) != cuts[0]:
                    return False
                pending += self._add_tensors(op)
        return any(map(is_product, self.cuts))

    def _add_tensors(self, op: Operation) -> list[SSAValue]:
        with_rows = {value: rows for value, rows in zip(tensors_of(op), self.cuts[op], strict=True) if rows}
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
        """Whether each result that is read elsewhere gets nothing from the dropped rows."""
        padded = {op.results[0] for op in self.slices if op.name == _PAD}
        for op in (op for op in ops if op in self.cuts):
            zeros = {index for index, value in enumerate(op.operands) if value in padded}
            is_linear = not isinstance(op, AtenOp) or op.name == "aten.to"
            if zeros and (is_linear or any(group <= zeros for group in op.rule.linear)):  # pyright: ignore
                padded.update(result for result in op.results if result in self.inner)
            elif any(result not in self.inner for result in op.results):
                return False
        return True

    def apply(self) -> None:
        for op, cut in self.cuts.items():
            pairs = zip(op.operands, cut, strict=False)
            op.operands = [self._sliced(x, rows, op) if rows and x not in self.inner else x for x, rows in pairs]
        for op, cut in self.cuts.items():
            for result, rows in zip(op.results, cut[len(op.operands) :], strict=True):
                if rows and result not in self.inner:
                    self._pad(result, rows)
        for value, rows in self.inner.items():
            set_type(value, rows.resized(value.type, self.kept.length))
        for op in self.slices:
            erase(op, op.operands)

    def _sliced(self, value: SSAValue, rows: Rows, user: Operation) -> SSAValue:
        b, short = Builder(user), rows.resized(value.type, self.kept.length)
        unfolded = b.op("view", [value], [rows.unfolded(value.type, rows.size)])
        part = b.op("slice", unfolded, [rows.unfolded(value.type, self.kept.length)], **self._bounds(rows))
        return b.op("view", part, [short])[0]

    def _pad(self, value: SSAValue, rows: Rows) -> None:
        b, uses, long = Builder.after(value), list(value.uses), value.type
        unfolded = b.op("view", [value], [rows.unfolded(value.type, self.kept.length)])
        padded = b.op("slice_backward", unfolded, [rows.unfolded(value.type, rows.size)], **self._bounds(rows))
        (restored,) = b.op("view", padded, [long])
        set_type(value, rows.resized(long, self.kept.length))
        for use in uses:
            use.operation.operands[use.index] = restored

    def _bounds(self, rows: Rows) -> dict[str, Size]:
        return {"dim": rows.dim + 1, "start": self.kept.start, "end": self.kept.start + self.kept.length, "step": 1}
