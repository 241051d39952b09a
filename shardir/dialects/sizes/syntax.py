"""Reading symbolic values and shapes, and the attribute that holds one: `#dist.expr<S - 1>`."""

import math
import re
from collections.abc import Sequence
from typing import Any

from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from shardir.dialects.sizes import calls
from shardir.dialects.sizes.evaluation import FUNCTIONS
from shardir.dialects.sizes.expr import Expr, Number, Polynomial, Size, Symbol, Symbolic

MAX_TERMS = 256

_ELEMENT = r"(?:complex|[a-z]++\d\w*+)\s*+[,<>]"
_STATIC_SHAPE = re.compile(rf"(?:[\d?]++x)*+(?:{_ELEMENT}|index\b)")
_NAME = re.compile(r"(?!x)[A-Za-z]\w*", re.ASCII)
_FLOATS = {"inf": math.inf, "nan": math.nan}
_ARGUMENTS = {"chunk": 3} | dict.fromkeys(
    ("floordiv", "min", "max", "add", "sub", "mul", "div", "pow"), 2
)
"""Every other function takes one."""


@irdl_attr_definition
class ExprAttr(Data[Symbolic]):
    """A symbolic size or float as an attribute, `#dist.expr<...>`."""

    name = "dist.expr"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Symbolic:
        with parser.in_angle_brackets():
            start = parser.pos
            value = read_value(parser)
        if not isinstance(value, Symbolic):
            parser.raise_error(f"the expression is always {value}; write that", start)
        return value

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


def is_symbol_name(name: str) -> bool:
    """A name must not be taken for a function, or for the `x` between dims."""
    return bool(_NAME.fullmatch(name)) and name not in FUNCTIONS and name not in _FLOATS


def declare(parser: AttrParser, symbol: Symbol | Number) -> None:
    """An expression holds its symbols themselves, not only their names, so the parser must remember
    them.
    """
    parser.attribute_aliases[f"symbol {symbol.name}"] = ExprAttr(symbol)


def format_shape(shape: Sequence[Size], dtype: str) -> str:
    """`8x64xf32`, or `B x (S + 1) x 64 x f32`."""
    if not any(isinstance(size, Expr) for size in shape):
        return "x".join((*map(str, shape), dtype))
    dims = (
        f"({size})" if isinstance(size, Polynomial) and len(size.parts) > 1 else str(size)
        for size in shape
    )
    return " x ".join((*dims, dtype))


def read_shape(parser: AttrParser) -> tuple[list[Size], Attribute]:
    """The dims and the element type."""
    sizes = []
    while not _STATIC_SHAPE.match(parser.lexer.input.content, parser.pos):
        sizes.append(read_size(parser))
        parser.parse_shape_delimiter()
    rest, element = parser.parse_ranked_shape()
    return sizes + rest, element


def read_size(parser: AttrParser) -> Size:
    start = parser.pos
    value = read_value(parser)
    if not isinstance(value, int | Expr):
        parser.raise_error(f"a size is an integer, but {value} is not", start)
    return value


def read_value(parser: AttrParser) -> Any:
    value = _read_product(parser)
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        value = value + _read_product(parser) if sign == "+" else value - _read_product(parser)
    return value


def _read_product(parser: AttrParser) -> Any:
    value = _read_factor(parser)
    while parser.parse_optional_punctuation("*"):
        value *= _read_factor(parser)
        if isinstance(value, Polynomial) and len(value.parts) > MAX_TERMS:
            parser.raise_error(f"the expression is too large: the limit is {MAX_TERMS} terms")
    return value


def _read_factor(parser: AttrParser) -> Any:
    if parser.parse_optional_punctuation("-"):
        return -_read_factor(parser)
    if (number := parser.parse_optional_number()) is not None:
        return number
    if parser.parse_optional_punctuation("("):
        value = read_value(parser)
        parser.parse_punctuation(")")
        return value
    start = parser.pos
    name = parser.expect(parser.parse_optional_identifier, "expected a size")
    if name in FUNCTIONS:
        args = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: read_value(parser))
        return _call(parser, name, args, start)
    if isinstance(declared := parser.attribute_aliases.get(f"symbol {name}"), ExprAttr):
        return declared.data
    if name not in _FLOATS:
        parser.raise_error(
            f"unknown symbol {name}; declare it with dist.symbol before its first use", start
        )
    return _FLOATS[name]


def _call(parser: AttrParser, name: str, args: list[Any], start: int) -> Any:
    if len(args) != _ARGUMENTS.get(name, 1):
        parser.raise_error(f"{name} does not take {len(args)} arguments", start)
    if name in ("floordiv", "chunk") and not all(isinstance(arg, Size) for arg in args):
        parser.raise_error(f"{name} takes integers", start)
    if name == "chunk" and (isinstance(args[1], Expr) or args[1] < 1):
        parser.raise_error("chunk needs a fixed, positive number of parts", start)
    return calls.SYMBOLIC_FUNCTIONS[name](*args)
