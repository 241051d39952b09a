"""`dist.tiles`, a loop that runs a function on a few rows at a time.

The function's intermediate values, such as the logits of a head with its loss, then never exist
whole.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import attr_def, opt_attr_def, traits_def, var_operand_def, var_result_def
from xdsl.traits import Pure

from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.constraints import instance_of, integer, list_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.types import TENSOR, layout_of, tensor_of, tensor_type
from shardir.dialects.sizes import Expr, Size, always_at_most, divides, minimum
from shardir.support.errors import ShardirError

MAX_TILES = 1 << 12
"""The most tiles that one loop may have."""


class Rows(NamedTuple):
    """Where a tensor has the rows that tiles divide.

    Its dim `dim` is seen as `outer x size x the rest`, and `size` counts the rows.
    """

    dim: int
    outer: Size
    size: Size
    axes: Axes = ()
    """The axes that split the rows unevenly. An even split is part of `outer`."""

    @property
    def ranks(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def longest_share(self) -> Size:
        """The rows of the first rank, which has the most."""
        return self.share_of(self.size, {axis.name: 0 for axis in self.axes})

    @property
    def shortest_share(self) -> Size:
        """The rows of the rank that has the fewest. Along each axis, that is the first or last."""
        ends = product(*([(axis.name, 0), (axis.name, axis.size - 1)] for axis in self.axes))
        return reduce(minimum, (self.share_of(self.size, dict(coords)) for coords in ends))

    def share_of(self, length: Size, coords: Coords) -> Size:
        """Returns how many rows the rank at `coords` has of a tile of `length`."""
        return Factor(length, self.axes).local_size(coords)

    def split_as_in(self, layout: Layout) -> Rows:
        """Returns the same rows, with the axes that split them in `layout`."""
        parts = self._cut(layout)
        return self._replace(axes=algebra.axes_of(parts[1])) if parts else self

    def parts(self, layout: Layout) -> tuple[Dim, ...] | None:
        """Returns the splits of the dim's three parts in `layout`.

        It returns None if the dim has no such parts, or if the layout splits the rows in another
        way.
        """
        parts = self._cut(layout)
        return parts if parts and parts[1] == self._dim(self.size) else None

    def _dim(self, length: Size) -> Dim:
        return algebra.canonical((Factor(length, self.axes),))

    def _cut(self, layout: Layout) -> tuple[Dim, ...] | None:
        if not 0 <= self.dim < len(layout.dims):
            return None
        if not divides(self.outer * self.size, layout.shape[self.dim]):
            return None
        inner = layout.shape[self.dim] // (self.outer * self.size)
        return algebra.cut(layout.dims[self.dim], (self.outer, self.size, inner))

    def resized(self, type_: Attribute, length: Size) -> Attribute:
        """Returns the type that a tensor has with only `length` of its rows."""
        return self._with_dims(type_, [algebra.join(self._parts_of(type_, length))])

    def unfolded(self, type_: Attribute, length: Size) -> Attribute:
        """Returns what `resized` does, but with a dim for each of the three parts."""
        return self._with_dims(type_, self._parts_of(type_, length))

    def _parts_of(self, type_: Attribute, length: Size) -> list[Dim]:
        parts = self.parts(layout_of(type_))
        if parts is None:
            raise ShardirError(
                f"dim {self.dim} of {type_} is not {self.outer} x {self.size} rows x the rest"
            )
        outer, _, inner = parts
        return [outer, self._dim(length), inner]

    def _with_dims(self, type_: Attribute, dims: Sequence[Dim]) -> Attribute:
        old = layout_of(type_)
        new = old.with_dims((*old.dims[: self.dim], *dims, *old.dims[self.dim + 1 :]))
        return tensor_type(new.shape, tensor_of(type_).dtype, new)


def tile_type(type_: Attribute, rows: Rows | None, length: Size) -> Attribute:
    """Returns the type of a value within one tile. A value without `rows` keeps its type."""
    return type_ if rows is None else rows.resized(type_, length)


@declared_op
class TilesOp(CallSyntax, DeclaredOp):
    """Calls `body` `count` times, each time on the next `tile` of the `rows`.

        %dx, %dw = dist.tiles(%x, %w)
            {body = @tile0, count = 8, rows = 64, tile = 8, cut = [[0, 2], []], joined = ...}

    If the last tile has another length, `last` names the function for it. `cut` has an entry for
    each operand, and `joined` one for each result. The entry `[dim, outer]` sees that dim as
    `outer x rows x the rest`. With the entry `[]`, every tile gets the whole operand, and the
    result is the sum over the tiles.

    Where ranks split the rows, each cuts its own. They have equal shares of every tile but the
    last, which takes what each has left: of 7 rows on 2 ranks, `tile = 2` and `count = 3` give the
    first rank 1, 1, 2 and the second 1, 1, 1.
    """

    name = "dist.tiles"

    inputs = var_operand_def(TENSOR)
    outputs = var_result_def(TENSOR)
    body_name = attr_def(
        instance_of(SymbolRefAttr, "the name of a function for 'body'"), attr_name="body"
    )
    last_name = opt_attr_def(
        instance_of(SymbolRefAttr, "the name of a function for 'last'"), attr_name="last"
    )
    count_attr = attr_def(integer("count"), attr_name="count")
    rows_attr = attr_def(attr_name="rows")
    tile_attr = attr_def(attr_name="tile")
    cut_attr = attr_def(list_of(ArrayAttr, "a list of lists for 'cut'"), attr_name="cut")
    joined_attr = attr_def(list_of(ArrayAttr, "a list of lists for 'joined'"), attr_name="joined")

    traits = traits_def(Pure())

    @classmethod
    def of(
        cls,
        inputs: Sequence[tuple[SSAValue, Rows | None]],
        outputs: Sequence[tuple[Attribute, Rows | None]],
        functions: Sequence[FuncOp],
        tiling: Tiling,
    ) -> TilesOp:
        """Makes the op. `functions` are the body, and then the last tile's if it has its own."""
        names = (SymbolRefAttr(function.sym_name.data) for function in functions)
        return cls.build(
            [value for value, _ in inputs],
            [type_ for type_, _ in outputs],
            **dict(zip(("body", "last"), names, strict=False)),
            count=tiling.tiles,
            rows=tiling.rows,
            tile=tiling.length,
            cut=[(rows.dim, rows.outer) if rows else () for _, rows in inputs],
            joined=[(rows.dim, rows.outer) if rows else () for _, rows in outputs],
        )

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.arg("rows"), self.arg("count"), self.arg("tile"))

    @property
    def cut(self) -> list[Rows | None]:
        """For each operand, its rows, or None if every tile gets all of it."""
        return self._rows_of(self.operands, self.arg("cut"))

    @property
    def joined(self) -> list[Rows | None]:
        """For each result, its rows, or None if it is the sum over the tiles."""
        return self._rows_of(self.results, self.arg("joined"))

    def functions(self) -> list[FuncOp]:
        """Returns the function of each tile."""
        body = self._function(self.body_name)
        last = self._function(self.last_name) if self.last_name else body
        return [body] * (self.arg("count") - 1) + [last]

    def check(self) -> None:
        rows, count, length = self.tiling
        if not (_is_size(rows) and _is_size(length) and 1 < count <= MAX_TILES):
            raise ShardirError(
                f"expected sizes for 'rows' and 'tile', and a 'count' from 2 to {MAX_TILES}"
            )
        last_length = self.tiling.last_length
        if isinstance(last_length, int) and last_length <= 0:
            raise ShardirError(
                f"{count - 1} tiles of {length} leave none of the {rows} rows for the last"
            )
        self._check_shares()
        functions = self.functions()
        self._check_function(functions[0], length)
        self._check_function(functions[-1], last_length)
        summed = [
            result for result, rows in zip(self.results, self.joined, strict=True) if not rows
        ]
        if any(layout_of(result).reduction != "sum" for result in summed):
            raise ShardirError(
                "a result that is summed over the tiles cannot have another reduction pending"
            )

    def _check_shares(self) -> None:
        """Checks that every rank has rows enough for an equal share of all tiles but the last."""
        _, count, length = self.tiling
        tiled = [rows for rows in (*self.cut, *self.joined) if rows]
        if not tiled:
            return
        if len({rows.axes for rows in tiled}) > 1:
            raise ShardirError("the operands and results must split the rows over the same axes")
        rows = tiled[0]
        is_too_long = always_at_most(rows.ranks * rows.shortest_share + 1, (count - 1) * length)
        if is_too_long or not divides(rows.ranks, length):
            raise ShardirError(
                f"the {rows.ranks} ranks must have equal shares of {count - 1} tiles of {length}"
            )

    def _check_function(self, function: FuncOp, length: Size) -> None:
        """Checks that a function takes and returns the types of a tile of `length`."""
        signature = function.function_type
        sides = (
            (self.operands, self.cut, signature.inputs.data),
            (self.results, self.joined, signature.outputs.data),
        )
        for values, entries, types in sides:
            if len(values) != len(types):
                raise ShardirError(f"@{function.sym_name.data} must match the operands and results")
            for value, rows, type_ in zip(values, entries, types, strict=True):
                expected = tile_type(value.type, rows, length)
                if type_ != expected:
                    raise ShardirError(
                        f"@{function.sym_name.data} has {type_} where a tile is {expected}"
                    )

    def _rows_of(
        self, values: Sequence[SSAValue], entries: Sequence[Sequence[Any]]
    ) -> list[Rows | None]:
        if len(values) != len(entries):
            raise ShardirError("'cut' and 'joined' must match the operands and results")
        return [self._rows(value, entry) for value, entry in zip(values, entries, strict=True)]

    def _rows(self, value: SSAValue, entry: Sequence[Any]) -> Rows | None:
        if not entry:
            return None
        if len(entry) != 2 or type(entry[0]) is not int or not _is_size(entry[1]):
            raise ShardirError("an entry of 'cut' or 'joined' is [] or [dim, outer]")
        dim, outer = entry
        return Rows(dim, outer, self.arg("rows")).split_as_in(layout_of(value))

    def _function(self, name: SymbolRefAttr) -> FuncOp:
        module = self.get_toplevel_object()
        ops = reversed(module.ops) if isinstance(module, ModuleOp) else ()
        functions = (op for op in ops if isinstance(op, FuncOp))
        found = next((op for op in functions if op.sym_name == name.root_reference), None)
        if found is None or not _can_run_a_tile(found):
            raise ShardirError(f"{name} must be a private function that has no tiles of its own")
        return found


class Tiling(NamedTuple):
    """A division of `rows` into a number of `tiles`. All but the last have the same `length`."""

    rows: Size
    tiles: int
    length: Size

    @property
    def last_length(self) -> Size:
        return self.rows - (self.tiles - 1) * self.length


def _can_run_a_tile(function: FuncOp) -> bool:
    is_private = function.sym_visibility is not None and function.sym_visibility.data == "private"
    if not is_private or not function.body.blocks:
        return False
    return not any(isinstance(op, TilesOp) for op in function.body.ops)


def _is_size(value: object) -> bool:
    return isinstance(value, Expr) or (type(value) is int and value > 0)
