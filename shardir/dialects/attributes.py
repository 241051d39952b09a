"""Converts between Python values and attributes, and prints attributes in a short form.

The short form is `{dim = [0, 1], eps = 1.0e-08}`, where MLIR would add `: i64` and `: f64`.
"""

import math
import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Attribute
from xdsl.printer import Printer

from shardir.dialects.sizes import Symbolic
from shardir.dialects.sizes.syntax import ExprAttr
from shardir.support.caches import shape_cache

_I1 = builtin.IntegerType(1)


def to_attr(value: object) -> Attribute:
    """Returns a Python value as an attribute.

    It takes None, bool, int, float, str, symbolic values, attributes, and lists and dicts of those.
    """
    match value:
        case Attribute():
            return value
        case list() | tuple():
            return builtin.ArrayAttr([to_attr(item) for item in value])
        case dict():
            return builtin.DictionaryAttr(to_attrs(value))
        case _:
            return _scalar_attr(value, repr(value))


def to_attrs(values: Mapping[str, object]) -> dict[str, Attribute]:
    """Returns a dict of Python values as an op's attributes."""
    return {name: to_attr(value) for name, value in values.items()}


@lru_cache(maxsize=1 << 14)
def symbol_ref(name: str) -> builtin.SymbolRefAttr:
    """Returns a reference to a state or a function. xDSL verifies each new one, which is slow."""
    return builtin.SymbolRefAttr(name)


def from_attr(attr: Attribute) -> Any:
    """Returns an attribute as a Python value. It undoes `to_attr`, but gives tuples for lists."""
    if type(attr) is builtin.StringAttr:  # the commonest, and xDSL's classes are slow to rule out
        return attr.data
    match attr:
        case builtin.IntegerAttr():
            return bool(attr.value.data) if attr.type == _I1 else attr.value.data
        case builtin.ArrayAttr():
            return tuple(from_attr(item) for item in attr.data)
        case builtin.FloatAttr():
            return attr.value.data
        case ExprAttr():
            return attr.data
        case builtin.NoneType() | builtin.NoneAttr():
            return None
        case builtin.DictionaryAttr():
            return {key: from_attr(item) for key, item in attr.data.items()}
        case _:
            return attr


def print_attrs(printer: Printer, attrs: Mapping[str, Attribute]) -> None:
    """Prints an attribute dictionary, unless it is empty, without the types that MLIR assumes."""
    if attrs:
        printer.print_string(" ")
        _print_entries(printer, attrs)


@shape_cache
def _scalar_attr(value: object, text: str) -> Attribute:
    """Returns the attribute for a scalar whose `repr` is `text`.

    `text` keeps apart, in the cache, values that compare equal: 1, 1.0 and True, or 0.0 and -0.0.
    """
    match value:
        case None:
            return builtin.NoneType()
        case bool():
            return builtin.BoolAttr.from_bool(value)
        case int():
            return builtin.IntegerAttr(value, 64)
        case float():
            return builtin.FloatAttr(value, 64)
        case str():
            return builtin.StringAttr(value)
        case Symbolic():
            return ExprAttr(value)
        case _:
            raise TypeError(f"{text} cannot be an attribute")


def _print_entries(printer: Printer, attrs: Mapping[str, Attribute]) -> None:
    printer.print_string("{")
    for index, (name, attr) in enumerate(attrs.items()):
        if index:
            printer.print_string(", ")
        printer.print_identifier_or_string_literal(name)
        printer.print_string(" = ")
        _print_short(printer, attr)
    printer.print_string("}")


def _print_short(printer: Printer, attr: Attribute) -> None:
    if type(attr) is builtin.ArrayAttr:
        with printer.in_square_brackets():
            printer.print_list(attr.data, lambda item: _print_short(printer, item))
    elif type(attr) is builtin.DictionaryAttr:
        _print_entries(printer, attr.data)
    elif type(attr) is builtin.IntegerAttr and attr.type == builtin.i64:
        printer.print_string(str(attr.value.data))
    elif type(attr) is builtin.FloatAttr and attr.type == builtin.f64:
        printer.print_string(_format_float(attr.value.data))
    else:
        printer.print_attribute(attr)


def _format_float(number: float) -> str:
    if not math.isfinite(number):
        # MLIR has no literal for infinity or NaN, and spells such a float by its bits.
        return f"0x{struct.pack('>d', number).hex().upper()} : f64"
    text = repr(number)
    return text if "." in text else text.replace("e", ".0e")  # MLIR does not lex `1e-08`
