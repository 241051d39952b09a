"""Builds the body of `@shardir.rows`: copies of the host values, and then sets of rows."""

from collections.abc import Hashable, Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, OpResult, Region, SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.builder import copy_of
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import is_float, is_tensor, tensor_of, tensor_type, with_layout
from shardir.dialects.module import ROW_PLAN
from shardir.dialects.row_plan import ROW_OPS
from shardir.dialects.sizes import Size
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.skipping.batch_values import BatchValues
from shardir.passes.skipping.frames import Extent, Frame
from shardir.passes.skipping.row_sets import (
    AnyOf,
    HostRows,
    Literal,
    Nonzero,
    Pattern,
    Picked,
    Reach,
    RowSet,
    Term,
    Window,
    length_of,
)

Type = tuple[Shape, str]


class HostFunction:
    """Emits the host's ops. Asked for the same op twice, it returns the first one's results."""

    def __init__(self, arguments: Sequence[SSAValue], host: BatchValues) -> None:
        """`arguments` are those of the step that hold the batch."""
        self.examples = host.examples
        self._host = host
        types = [with_layout(each, None) if is_tensor(each) else each.type for each in arguments]
        self._aten_ops = Block(arg_types=types)
        self._row_ops = Block()
        self._copies: dict[SSAValue, SSAValue] = {}
        for argument, own in zip(arguments, self._aten_ops.args, strict=True):
            own.name_hint = argument.name_hint
            self._copies[argument] = own
        self._tables: dict[HostRows, SSAValue] = {}
        self._emitted: dict[Hashable, Sequence[SSAValue]] = {}

    def emit(
        self, name: str, operands: Sequence[SSAValue], types: Sequence[Type], **args: Hashable
    ) -> Sequence[SSAValue]:
        """Emits an op of the `rows` dialect, and returns its results."""
        key = name, tuple(operands), tuple(types), tuple(args.items())
        if key not in self._emitted:
            op = ROW_OPS[name].build(operands, [tensor_type(*type_) for type_ in types], **args)
            self._row_ops.add_op(op)
            self._emitted[key] = op.results
        return self._emitted[key]

    def finished(self, results: Sequence[SSAValue]) -> FuncOp:
        block = self._aten_ops
        for op in list(self._row_ops.ops):
            block.add_op(self._row_ops.detach_op(op))
        block.add_op(ReturnOp(*results))
        erase_dead_ops(block, only=lambda op: op.name != "rows.balance")
        types = block.arg_types, [result.type for result in results]
        return FuncOp(ROW_PLAN, types, Region(block))

    def grid(self, length: Size | None) -> Shape:
        """Returns the shape of a set or a table, for examples of `length` or for whole ones."""
        return self.examples, 1 if length is None else length

    def table(self, rows: HostRows) -> SSAValue:
        """Returns a host value as `[examples, positions, ...]`, with 1 for what it lacks."""
        if rows not in self._tables:
            b = AtenBuilder(self._aten_ops)
            value = self._copy(rows.value)
            shape, dtype, _ = tensor_of(value)
            if is_float(dtype) and dtype not in ("f32", "f64"):
                value = b.aten("to", value, dtype="f32")
            sizes = (stretch.size if stretch else 1 for stretch in (rows.examples, rows.positions))
            extent = Extent(*sizes)
            frame = Frame.of(shape, rows.examples, rows.positions)
            self._tables[rows] = frame.rows_first(b, value, extent, tuple(extent))
        return self._tables[rows]

    def set_of(self, rows: RowSet, length: Size | None) -> SSAValue:
        """Returns a set as booleans, for each position of examples of `length` or for each one."""
        return self._combined("union", [self._term(term) for term in rows.terms], length)

    def visible_keys(self, pattern: Pattern) -> SSAValue:
        return self._combined(
            "intersection", list(map(self._literal, pattern.keys)), pattern.length
        )

    def documents(self, pattern: Pattern) -> list[SSAValue]:
        """Returns the table of a pattern's documents, in a list that is empty if it has none."""
        if pattern.documents is None:
            return []
        sides = list(map(self.table, pattern.documents))
        return list(self.emit("documents", sides, [(self.grid(pattern.length), "i64")]))

    def _combined(self, name: str, sets: Sequence[SSAValue], length: Size | None) -> SSAValue:
        if len(sets) == 1 and tensor_of(sets[0]).shape == self.grid(length):
            return sets[0]
        return self._set(name, sets, length)

    def _set(
        self, name: str, operands: Sequence[SSAValue], length: Size | None, **args: Hashable
    ) -> SSAValue:
        return self.emit(name, operands, [(self.grid(length), "i1")], **args)[0]

    def _term(self, term: Term, length: Size | None = None) -> SSAValue:
        length = next((each for each in map(length_of, term) if each is not None), length)
        return self._combined("intersection", list(map(self._literal, term)), length)

    def _literal(self, literal: Literal) -> SSAValue:
        length = length_of(literal)
        match literal:
            case Window(_, start, size):
                return self._set("window", [], length, start=start, size=size)
            case Nonzero(rows, zero, negated):
                args = {"zero": zero, "negated": negated}
                start = rows.window.start if rows.window else 0
                return self._set("nonzero", [self.table(rows)], length, start=start, **args)
            case Picked(indices, Window(_, start, size)):
                return self._set("picked", [self.table(indices)], length, start=start, size=size)
            case AnyOf(rows):
                return self._set("any", [self._term(rows)], None)
            case Reach(pattern, queries):
                sets = [self._term(queries, length), self.visible_keys(pattern)]
                flags = {name: getattr(pattern, name) for name in _FLAGS}
                return self._set("reach", [*sets, *self.documents(pattern)], length, **flags)

    def _copy(self, value: SSAValue) -> SSAValue:
        """Returns this function's copy of a host value of the step."""
        original = self._host.original(value)
        assert original is not None
        if original not in self._copies:
            assert isinstance(original, OpResult)
            op = original.op
            types = [with_layout(result, None) for result in op.results]
            copy = copy_of(op, list(map(self._copy, op.operands)), types)
            self._aten_ops.add_op(copy)
            self._copies.update(zip(op.results, copy.results, strict=True))
        return self._copies[original]


_FLAGS = ("is_self", "is_causal", "is_finite")
