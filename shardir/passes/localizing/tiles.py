"""Unrolls a `dist.tiles` into the calls that one rank makes."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.default_tiles import default_tiles_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.tiles import Rows, TilesOp
from shardir.dialects.dist.types import layout_of, tensor_of, tensor_type
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Size
from shardir.passes.localizing.dense import Localizer, viewed
from shardir.passes.outlining import private_function

_HALF = ("f16", "bf16")


def emit_with_tiles(op: Operation, localizer: Localizer, caller: str) -> list[FuncOp]:
    """Emits the local form of any op but a schedule, and returns the functions that it calls.

    Only a `dist.tiles` has some. Their names begin with the `caller`'s.
    """
    if isinstance(op, TilesOp):
        return _LocalTiles(op, localizer, caller).emit()
    localizer.emit(op)
    return []


def _sums_in_fp32(module: ModuleOp) -> bool:
    """Returns whether the tiles' half-precision gradients of weights are summed in fp32.

    Tiles that the user has not asked for must not cost the gradients any precision.
    """
    return bool(options_of(module).master_grad or default_tiles_of(module))


class _LocalTiles:
    """Emits the calls for one loop. Each tile after the first adds to the sums so far, in place."""

    def __init__(self, op: TilesOp, outer: Localizer, prefix: str) -> None:
        self.op = op
        self.outer = outer
        self.prefix = prefix
        module = op.get_toplevel_object()
        self.wide_gradients = isinstance(module, ModuleOp) and _sums_in_fp32(module)
        self.builder = Builder(outer.block, like=op)
        self.summed = [index for index, rows in enumerate(op.joined) if rows is None]
        """The indices of the results that are sums over the tiles."""
        self.variants: dict[tuple[FuncOp, bool], FuncOp] = {}

    def emit(self) -> list[FuncOp]:
        """Appends the calls to the outer block, and returns the functions that they need."""
        op = self.op
        if not any(map(self.outer.holds, op.results)):
            return []
        operands = [
            self._unfolded(self.outer.local(value), value, rows, op.tiling.rows)
            for value, rows in zip(op.operands, op.cut, strict=True)
        ]
        calls: list[Sequence[SSAValue]] = []
        for index, body in enumerate(op.functions()):
            totals = [calls[-1][i] for i in self.summed] if calls else []
            calls.append(self._call(body, index, operands, totals))
        for result, rows in zip(op.results, op.joined, strict=True):
            parts = [results[result.index] for results in calls]
            if rows:
                self.outer.values[result] = self._joined(parts, result, rows)
            else:
                self.outer.values[result] = _cast(self.builder, parts[-1], tensor_of(result).dtype)
        return list(self.variants.values())

    def _call(
        self, body: FuncOp, index: int, operands: Sequence[SSAValue], totals: Sequence[SSAValue]
    ) -> Sequence[SSAValue]:
        """Emits the call for the tile at `index`, and returns its results."""
        function = self._variant(body, adds=bool(totals))
        signature = function.function_type
        parts = [
            self._tile(value, rows, index, tensor_of(type_).shape) if rows else value
            for value, rows, type_ in zip(operands, self.op.cut, signature.inputs, strict=False)
        ]
        call = CallOp(function.sym_name.data, [*parts, *totals], signature.outputs.data)
        return self.builder.insert(call).results

    def _variant(self, body: FuncOp, adds: bool) -> FuncOp:
        """Returns the local form of `body`. With `adds`, it also takes the sums so far."""
        if (body, adds) not in self.variants:
            inner = Localizer(self.outer.coords, self.outer.assume)
            inner.take_arguments_of(body)
            *ops, end = body.body.block.ops
            for op in ops:
                inner.emit(op)
            returned = [inner.local(value) for value in end.operands]
            for index in self.summed:
                returned[index] = self._accumulated(inner, returned[index], adds)
            inner.block.add_op(ReturnOp(*returned))
            inner.drop_unused()
            suffix = ".first" if self.summed and not adds else ""
            name = f"{self.prefix}.{body.sym_name.data}{suffix}"
            self.variants[body, adds] = private_function(name, inner.block)
        return self.variants[body, adds]

    def _accumulated(self, inner: Localizer, term: SSAValue, adds: bool) -> SSAValue:
        """Returns the sum so far with one tile's `term`.

        Half-precision losses and statistics are summed in fp32. A weight's gradient may be.
        """
        shape, dtype, _ = tensor_of(term)
        is_matrix = sum(size != 1 for size in shape) >= 2
        if dtype in _HALF and (self.wide_gradients or not is_matrix):
            dtype = "f32"
        builder = inner.builder_after(term)
        if not adds:
            return _cast(builder, term, dtype)
        total = inner.block.insert_arg(tensor_type(shape, dtype), len(inner.block.args))
        return builder.aten("add", total, term, dtype=dtype)

    def _unfolded(self, local: SSAValue, of: SSAValue, rows: Rows | None, length: Size) -> SSAValue:
        """Returns a view of `local` in which the rows have a dim of their own, after `rows.dim`.

        `local` is this rank's share of `length` rows of the global value `of`.
        """
        if rows is None:
            return local
        parts = rows.parts(layout_of(of))
        shape = tensor_of(local).shape
        assert parts is not None
        outer, _, inner = (algebra.local_size(part, self.outer.coords) for part in parts)
        share = rows.share_of(length, self.outer.coords)
        return viewed(self.builder, local, _with_dim(shape, rows.dim, outer, share, inner))

    def _tile(self, unfolded: SSAValue, rows: Rows, index: int, shape: Shape) -> SSAValue:
        """Emits this rank's part of the tile at `index`, in `shape`."""
        tiling = self.op.tiling
        length = tiling.length if index < tiling.tiles - 1 else tiling.last_length
        start = index * (tiling.length // rows.ranks)
        share = rows.share_of(length, self.outer.coords)
        dim = rows.dim + 1
        cut = _with_dim(tensor_of(unfolded).shape, dim, share)
        part = self.builder.aten(
            "slice", unfolded, shape=cut, dim=dim, start=start, end=start + share, step=1
        )
        return viewed(self.builder, part, shape)

    def _joined(self, parts: Sequence[SSAValue], result: SSAValue, rows: Rows) -> SSAValue:
        """Emits the concatenation of the tiles' parts of a result."""
        tiling = self.op.tiling
        lengths = [tiling.length] * (tiling.tiles - 1) + [tiling.last_length]
        pieces = [
            self._unfolded(part, result, rows, length)
            for part, length in zip(parts, lengths, strict=True)
        ]
        dim = rows.dim + 1
        share = rows.share_of(tiling.rows, self.outer.coords)
        shape = _with_dim(tensor_of(pieces[0]).shape, dim, share)
        joined = self.builder.aten("cat", *pieces, shape=shape, dim=dim)
        return viewed(self.builder, joined, tensor_of(self.outer.dense(result)).shape)


def _with_dim(shape: Shape, dim: int, *sizes: Size) -> Shape:
    """Returns `shape` with `sizes` in the place of one dim."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def _cast(builder: Builder, value: SSAValue, dtype: str) -> SSAValue:
    return value if tensor_of(value).dtype == dtype else builder.aten("to", value, dtype=dtype)
