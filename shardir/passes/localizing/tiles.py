"""`dist.tiles` as one rank's list of calls."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, Region, SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.default_tiles import default_tiles_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.tiles import Rows, TilesOp
from shardir.dialects.dist.types import layout_of, tensor_of, tensor_type
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import Size
from shardir.passes.localizing.dense import Localizer

_HALF = ("f16", "bf16")


def emit_with_tiles(op: Operation, localizer: Localizer, caller: str) -> list[FuncOp]:
    """Emits any op, and returns the local functions that it calls, whose names begin with the `caller`'s."""
    if isinstance(op, TilesOp):
        return _LocalTiles(op, localizer, caller).emit()
    localizer.emit(op)
    return []


def _sums_in_fp32(module: ModuleOp) -> bool:
    """Tiles that the user has not asked for must not cost the gradients any precision."""
    return bool(options_of(module).master_grad or default_tiles_of(module))


class _LocalTiles:
    """Emits the calls for one loop. Each tile after the first adds to the sums so far, in place."""

    def __init__(self, op: TilesOp, outer: Localizer, prefix: str) -> None:
        self.op, self.outer, self.prefix = op, outer, prefix
        module = op.get_toplevel_object()
        self.wide_gradients = isinstance(module, ModuleOp) and _sums_in_fp32(module)
        self.builder = Builder(outer.block, like=op)
        self.summed = [index for index, rows in enumerate(op.joined) if rows is None]
        self.variants: dict[tuple[FuncOp, bool], FuncOp] = {}

    def emit(self) -> list[FuncOp]:
        """Returns the functions that the calls need."""
        op, tiling = self.op, self.op.tiling
        if not any(map(self.outer.holds, op.results)):
            return []
        pairs = zip(op.operands, op.cut, strict=True)
        operands = [self._unfolded(self.outer.local(value), value, rows, tiling.rows) for value, rows in pairs]
        calls: list[Sequence[SSAValue]] = []
        for index, body in enumerate(op.functions()):
            length = tiling.length if index < tiling.tiles - 1 else tiling.last_length
            totals = [calls[-1][i] for i in self.summed] if calls else []
            function = self._variant(body, adds=bool(totals))
            types = function.function_type
            parts = [
                self._tile(value, rows, index, length, tensor_of(type_).shape) if rows else value
                for value, rows, type_ in zip(operands, op.cut, types.inputs, strict=False)
            ]
            call = CallOp(function.sym_name.data, [*parts, *totals], types.outputs.data)
            calls.append(self.builder.insert(call).results)
        for result, rows in zip(op.results, op.joined, strict=True):
            parts = [results[result.index] for results in calls]
            dtype = tensor_of(result).dtype
            whole = self._joined(parts, result, rows) if rows else _cast(self.builder, parts[-1], dtype)
            self.outer.values[result] = whole
        return list(self.variants.values())

    def _variant(self, body: FuncOp, adds: bool) -> FuncOp:
        if (body, adds) not in self.variants:
            inner = Localizer(self.outer.coords, self.outer.assume)
            inner.values = {arg: inner.argument(arg) for arg in body.args}
            *ops, end = body.body.block.ops
            for op in ops:
                inner.emit(op)
            returned = [inner.local(value) for value in end.operands]
            for index in self.summed:
                returned[index] = self._accumulated(inner, returned[index], adds)
            inner.block.add_op(ReturnOp(*returned))
            inner.drop_unused()
            name = f"{self.prefix}.{body.sym_name.data}" + ("" if adds or not self.summed else ".first")
            types = (inner.block.arg_types, [value.type for value in returned])
            self.variants[body, adds] = FuncOp(name, types, Region(inner.block), "private")
        return self.variants[body, adds]

    def _accumulated(self, inner: Localizer, term: SSAValue, adds: bool) -> SSAValue:
        """Half-precision losses and statistics are summed in fp32. A weight's gradient may be."""
        shape, dtype, _ = tensor_of(term)
        if dtype in _HALF and (self.wide_gradients or sum(size != 1 for size in shape) < 2):
            dtype = "f32"
        maker = term.owner if isinstance(term.owner, Operation) else None
        builder = Builder((maker and maker.next_op) or inner.block, like=maker)
        if not adds:
            return _cast(builder, term, dtype)
        total = inner.block.insert_arg(tensor_type(shape, dtype), len(inner.block.args))
        return builder.aten("add", total, term, dtype=dtype)

    def _unfolded(self, local: SSAValue, of: SSAValue, rows: Rows | None, length: Size) -> SSAValue:
        """A view in which the rows have a dim of their own, after `rows.dim`. `local` is a share of `length` rows."""
        if rows is None:
            return local
        parts, shape = rows.parts(layout_of(of)), tensor_of(local).shape
        assert parts is not None
        outer, _, inner = (algebra.local_size(part, self.outer.coords) for part in parts)
        share = rows.share_of(length, self.outer.coords)
        return self._view(local, (*shape[: rows.dim], outer, share, inner, *shape[rows.dim + 1 :]))

    def _tile(self, unfolded: SSAValue, rows: Rows, index: int, length: Size, shape: Shape) -> SSAValue:
        """This rank's part of the tile at `index`, which has `length` rows on all ranks together."""
        dim = rows.dim + 1
        sizes = tensor_of(unfolded).shape
        start = index * (self.op.tiling.length // rows.ranks)
        share = rows.share_of(length, self.outer.coords)
        cut = (*sizes[:dim], share, *sizes[dim + 1 :])
        part = self.builder.aten("slice", unfolded, shape=cut, dim=dim, start=start, end=start + share, step=1)
        return self._view(part, shape)

    def _joined(self, parts: Sequence[SSAValue], result: SSAValue, rows: Rows) -> SSAValue:
        tiling, dim = self.op.tiling, rows.dim + 1
        lengths = [*[tiling.length] * (tiling.tiles - 1), tiling.last_length]
        pieces = [self._unfolded(part, result, rows, length) for part, length in zip(parts, lengths, strict=True)]
        sizes = tensor_of(pieces[0]).shape
        share = rows.share_of(tiling.rows, self.outer.coords)
        joined = self.builder.aten("cat", *pieces, shape=(*sizes[:dim], share, *sizes[dim + 1 :]), dim=dim)
        return self._view(joined, tensor_of(self.outer.dense(result)).shape)

    def _view(self, value: SSAValue, shape: Shape) -> SSAValue:
        return value if tensor_of(value).shape == shape else self.builder.aten("view", value, shape=shape)


def _cast(builder: Builder, value: SSAValue, dtype: str) -> SSAValue:
    return value if tensor_of(value).dtype == dtype else builder.aten("to", value, dtype=dtype)
