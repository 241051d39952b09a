"""Parses the bracket notation for meshes and layouts. One grammar serves the IR, plans and flags.

A `parse_` function takes a whole string. A `read_` function takes its part from an xDSL parser that
is in the middle of a text.
"""

import math
import re
from collections.abc import Callable, Generator, Sized
from contextlib import contextmanager
from typing import TypeVar, get_args

from xdsl.context import Context
from xdsl.parser import AttrParser, Parser
from xdsl.utils.exceptions import ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout, Reduction, Shape, Slice
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.dist.open_layout import OpenLayout
from shardir.dialects.sizes import symbols_in
from shardir.dialects.sizes.syntax import declare, read_size
from shardir.support.errors import ShardirError

T = TypeVar("T")

_OUTLINE = re.compile(r"\s*\[(?P<dims>[^\]]*)\]\s*(,\s*partial\s*<\s*\w+\s*:(?P<partial>.*)>\s*)?")
_DIM = re.compile(r"(?:\([^)]*\)|[^,(])+")
_AXIS_NAME = re.compile(r"(?!_\b)\b[A-Za-z_][\w.]*")


def parse_layout(text: str, mesh: Mesh, shape: Shape) -> Layout:
    """Reads a layout such as `[dp, (3, 768:tp)]` or `[_, _], partial<sum: tp>`."""
    return _read_all(text, "layout", lambda parser: read_layout(parser, mesh, shape))


def parse_open_layout(text: str, mesh: Mesh, shape: Shape) -> OpenLayout:
    """Reads a layout in which `?` may leave dims open, such as `[?, tp]`."""
    return _read_all(text, "layout", lambda parser: read_open_layout(parser, mesh, shape))


def parse_layout_on_slice(text: str, mesh: Mesh, shape: Shape) -> Layout:
    """Reads a layout as it prints, which may end in a slice of the mesh: `[dp, _] on [pp = 1]`."""

    def read(parser: AttrParser) -> Layout:
        layout = read_layout(parser, mesh, shape)
        if parser.parse_optional_keyword("on"):
            return layout.on(read_slice(parser, mesh))
        return layout

    return _read_all(text, "layout", read)


def axes_by_dim(text: str, shape: Sized | None = None) -> tuple[list[list[str]], list[str]]:
    """Returns the names of the axes on each dim of a layout, and those that it is partial on.

    It needs no mesh. If a `shape` is given, the layout must have as many dims.
    """
    match = _OUTLINE.fullmatch(text)
    if match is None:
        raise ShardirError(f"bad layout {text!r}: expected dims in brackets, such as '[_, tp]'")
    dims = [_AXIS_NAME.findall(dim) for dim in _DIM.findall(match["dims"].strip())]
    if shape is not None and len(dims) != len(shape):
        raise ShardirError(f"{text!r} has {len(dims)} dims, but its tensor has {len(shape)}")
    return dims, _AXIS_NAME.findall(match["partial"] or "")


def parse_mesh(text: str) -> Mesh:
    """Reads a mesh such as `dp=2,tp=2`, optionally followed by `ranks [1, 0, 3, 2]`."""
    return _read_all(text, "mesh", lambda parser: read_mesh(parser, "m", AttrParser.Delimiter.NONE))


def read_mesh(
    parser: AttrParser, name: str, delimiter: AttrParser.Delimiter = AttrParser.Delimiter.ANGLE
) -> Mesh:
    """Reads `<dp = 2, tp = 2>`, and the `ranks [...]` that may follow it."""
    with located(parser):
        sizes = parser.parse_comma_separated_list(delimiter, lambda: _read_axis_and_count(parser))
        axes = [Axis(axis, size) for axis, size in sizes]
        ranks = None
        if parser.parse_optional_keyword("ranks"):
            ranks = parser.parse_comma_separated_list(
                parser.Delimiter.SQUARE, lambda: _read_count(parser)
            )
        return Mesh.of(axes, ranks, name)


def read_slice(parser: AttrParser, mesh: Mesh) -> Slice:
    """Reads the optional `[pp = 1]` after a mesh's name."""
    at: list[tuple[Axis, int]] = []
    with located(parser):
        fixed = parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: _read_axis_and_count(parser)
        )
        for name, index in fixed or ():
            mesh.resolve(name)  # refuses an unknown axis
            if index >= mesh.size_of(name):
                raise ShardirError(f"{name} = {index} is outside the mesh <{mesh.notation}>")
            at += mesh.slice_at(name, index)
    return tuple(at)


def read_layout(parser: AttrParser, mesh: Mesh, shape: Shape, at: Slice = ()) -> Layout:
    """Reads `[dp, _]`, and the `, partial<sum: tp>` that may follow it."""
    with located(parser):
        layout, open_dims = read_open_layout(parser, mesh, shape, at)
        if open_dims:
            raise ShardirError("no dim can be left open here; write '_' or an axis for each '?'")
    return layout


def read_open_layout(parser: AttrParser, mesh: Mesh, shape: Shape, at: Slice = ()) -> OpenLayout:
    """Reads a layout as `read_layout` does, but takes `?` for a dim."""
    # A layout that stands alone, as in a plan, has no declarations before it.
    for symbol in symbols_in(shape):
        declare(parser, symbol)
    with located(parser):
        written = parser.parse_comma_separated_list(
            parser.Delimiter.SQUARE, lambda: _read_dim(parser, mesh)
        )
        if len(written) != len(shape):
            raise ShardirError(
                f"the layout has {len(written)} dims, "
                f"but the tensor {list(shape)} has rank {len(shape)}"
            )
        dims = map(_sized, written, shape)
        is_partial = parser.parse_optional_punctuation(",")
        partial, reduction = _read_partial(parser, mesh) if is_partial else ((), "sum")
        open_dims = frozenset(index for index, dim in enumerate(written) if dim is None)
        if open_dims and (partial or at):
            raise ShardirError("a layout with an open dim cannot be partial, or lie on a slice")
        return OpenLayout(Layout.of(mesh, dims, partial, reduction, at), open_dims)


@contextmanager
def located(parser: AttrParser) -> Generator[None]:
    """Reports a `ShardirError` as a parse error at the position where the block began."""
    start = parser.pos
    try:
        yield
    except ShardirError as error:
        parser.raise_error(error.message, start)


def _read_all(text: str, what: str, read: Callable[[AttrParser], T]) -> T:
    """Runs `read` on the whole of `text`. `what` names the expected thing in an error."""
    try:
        parser = Parser(Context(), text)
        result = read(parser)
        if parser._current_token.kind != MLIRTokenKind.EOF:
            parser.raise_error("unexpected text at the end")
    except ParseError as error:
        raise ShardirError(f"bad {what} {text!r}: {error.msg}") from None
    return result


def _read_count(parser: AttrParser) -> int:
    return parser.parse_integer(allow_boolean=False, allow_negative=False)


def _read_axis_and_count(parser: AttrParser) -> tuple[str, int]:
    """Reads `dp = 2`."""
    name = parser.expect(parser.parse_optional_identifier, "expected an axis")
    parser.parse_punctuation("=")
    return name, _read_count(parser)


def _read_axes(parser: AttrParser, mesh: Mesh) -> Axes:
    """Reads `dp*tp`, or `_` for no axes."""
    with located(parser):
        name = parser.expect(parser.parse_optional_identifier, "expected an axis or '_'")
        axes = () if name == "_" else mesh.resolve(name)
        while axes and parser.parse_optional_punctuation("*"):
            name = parser.expect(parser.parse_optional_identifier, "expected an axis")
            axes += mesh.resolve(name)
    return axes


def _read_dim(parser: AttrParser, mesh: Mesh) -> list[Factor] | Axes | None:
    """Reads factors such as `(3, 32:tp)`, or only axes, which split the dim, or `?` as None."""
    if parser.parse_optional_punctuation("?"):
        return None

    def factor() -> Factor:
        size = read_size(parser)
        if isinstance(size, int) and size < 0:
            raise ShardirError(f"a factor cannot be {size}")
        axes = _read_axes(parser, mesh) if parser.parse_optional_punctuation(":") else ()
        return Factor(size, axes)

    factors = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, factor)
    return _read_axes(parser, mesh) if factors is None else factors


def _sized(written: list[Factor] | Axes | None, size: int) -> Dim:
    """Returns what `_read_dim` read as a dim of `size`."""
    if not isinstance(written, list):
        return (Factor(size, written or ()),)
    if (product := math.prod(factor.size for factor in written)) != size:
        raise ShardirError(f"the factors multiply to {product}, but the dim has size {size}")
    return tuple(written)


def _read_partial(parser: AttrParser, mesh: Mesh) -> tuple[Axes, Reduction]:
    parser.parse_keyword("partial")
    with parser.in_angle_brackets():
        name = parser.parse_identifier()
        for reduction in get_args(Reduction):
            if name == reduction:
                parser.parse_punctuation(":")
                return _read_axes(parser, mesh), reduction
        raise ShardirError(f"unknown reduction {name!r}; a partial is a sum, max or min")
