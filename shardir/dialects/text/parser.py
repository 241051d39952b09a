"""Text to a module. Whatever the text, the outcome is a module or a `ShardirError` with a position."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr, TensorType
from xdsl.ir import Attribute, Operation, TypeAttribute
from xdsl.parser import Parser, ParserState
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input

from shardir.collector import no_collection
from shardir.dialects.base import read_types
from shardir.dialects.context import make_context
from shardir.dialects.dist.notation import located
from shardir.dialects.dist.types import DistTensorType, tensor_of, tensor_type
from shardir.dialects.text.lexer import STRING, Lexer
from shardir.dialects.verifier import check_version, verify
from shardir.errors import ShardirError, did_you_mean

MAX_BYTES = 1 << 31
MAX_NESTING = 64
MAX_SPLAT_ELEMENTS = 1 << 26
"""For all of a file's `dense<0.0>` constants together, since each one is expanded in memory."""

T = TypeVar("T")

_TOO_DEEP = f"the nesting is too deep: the limit is {MAX_NESTING} levels"
_TYPE = re.compile(r"(?:!dist\.)?tensor<[^<>\n]*+(?:<[^<>\n]*+>)?>")
_ENTRY = re.compile(rf'\w++ = (?:[^,{{}}\[\]<>"\n]++|{STRING}|\[[^\[\]"\n]*+\]|<(?:[^<>"\n]++|{STRING})*+>)++(?=[,}}])')
_DICT = re.compile(rf'\{{(?:[^{{}}"\n]++|{STRING})*+\}}')
_CALL = re.compile(r"%(\d++) = (aten\.\w++)\(((?:%\d++(?:, %\d++)*+)?)\)", re.ASCII)
_VERSION = re.compile(r"(?:builtin\.)?module\s++attributes\s*+\{[^\n]*?shardir\.version = (\d{1,9})\b")


def parse_module(source: str | bytes, name: str = "<input>", first_line: int = 1) -> ModuleOp:
    """Parses and verifies. `name` and `first_line` place the text in its file, for errors."""
    text = decode(source, name)
    if version := _VERSION.search(text, 0, 1 << 20):  # a newer format may not even parse
        check_version(int(version[1]), _position(text, version.start(1), name, first_line))
    with no_collection():
        module = _Reader(text, name, first_line).read()
        verify(module)
    return module


def decode(source: str | bytes, name: str) -> str:
    """The text of a file, with no byte order mark and with plain line ends."""
    if not isinstance(source, str | bytes):
        raise ShardirError(f"expected the text of a program, but got a {type(source).__name__}")
    check_size(len(source), name)
    if isinstance(source, bytes):
        encoding = "utf-16" if source[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        try:
            source = source.decode(encoding)
        except UnicodeDecodeError as error:
            before = source[: error.start].decode(encoding, "replace")
            raise ShardirError("the file is not UTF-8 text", _position(before, len(before), name, 1)) from None
    return source.removeprefix("\ufeff").replace("\r\n", "\n")


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ShardirError(f"the input is too large: the limit is {MAX_BYTES >> 30} GiB", f"{name}:1:1")


class _Reader(Parser):
    """xDSL's parser, which here also records each op's position and reads a repeated spelling only once."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        super().__init__(make_context(), "", name)
        self.text, self.file, self.first_line = text, StringAttr(name), first_line
        self.line, self.column, self.counted_to, self.depth = first_line, 1, 0, 0
        self.known: dict[str, Any] = {}
        self.elements_left = len(text) + MAX_SPLAT_ELEMENTS

    def read(self) -> ModuleOp:
        try:
            self._parser_state = ParserState(Lexer(Input(self.text, self.file.data)))
            if self.pos >= len(self.text):
                self.raise_error("the input is empty; expected a program", 0)
            module = self.parse_module()
        except ParseError as error:
            message = error.msg.replace("Could not parse entire input!", "expected an op")
            raise self._error(message, error.span.start) from None
        except RecursionError:
            raise self._error(_TOO_DEEP, self.pos) from None
        except Exception as error:  # xDSL lets errors of many other kinds through, on malformed attributes
            message = error.message if isinstance(error, ShardirError) else f"malformed IR: {error}"
            raise self._error(message.splitlines()[0], self.pos) from None
        if not isinstance(module.location, FileLineColLoc):
            module.location = FileLineColLoc(self.file, IntAttr(self.first_line), IntAttr(1))
        return module

    def parse_operation(self) -> Operation:
        start = self.pos
        self.line += self.text.count("\n", self.counted_to, start)
        line_start = self.text.rfind("\n", self.counted_to, start)
        self.column = start - line_start if line_start >= 0 else self.column + start - self.counted_to
        self.counted_to = start
        location = FileLineColLoc.new((self.file, IntAttr(self.line), IntAttr(self.column)))
        op = self._read_call() or self._nested(super().parse_operation)
        op.location = location
        return op

    def _read_call(self) -> Operation | None:
        """Most lines of a printed program begin `%7 = aten.mm(%5, %6)`. Anything else takes the general way."""
        if (match := _CALL.match(self.text, start := self.pos)) is None or match[1] in self.forward_ssa_references:
            return None
        kind = self.ctx.get_optional_op(match[2])
        operands = [self.ssa_values.get(name, ()) for name in match[3][1:].split(", %") if name]
        if kind is None or not all(operands) or match[1] in self.ssa_values:
            return None
        self._resume_from(match.end())
        attributes, types = self.parse_optional_attr_dict(), read_types(self)
        if len(types) != 1:
            self.raise_error(f"the op has {len(types)} result types, but binds one name", start)
        self.parse_optional_location()
        op = kind.create(operands=[values[0] for values in operands], result_types=types, attributes=attributes)
        self.ssa_values[match[1]] = op.results
        return op

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return dict(self._once(_DICT, super().parse_optional_attr_dict))

    def parse_optional_attribute(self) -> Attribute | None:
        return self._nested(super().parse_optional_attribute)

    def parse_optional_type(self) -> TypeAttribute | None:
        return self._once(_TYPE, self._read_type)

    def _parse_attribute_entry(self) -> tuple[str, Attribute]:
        return self._once(_ENTRY, super()._parse_attribute_entry)

    def _parse_tensor_literal(self) -> Any:
        return self._nested(super()._parse_tensor_literal)

    def _parse_dense_literal_type(self) -> Any:
        start, type_ = self.pos, super()._parse_dense_literal_type()
        self.elements_left -= math.prod(type_.get_shape())
        if self.elements_left < 0:
            self.raise_error("the constant is too large to expand; use aten.full", start)
        return type_

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if op := self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack):
            return op
        advice = did_you_mean(name[:100], (op.name for op in self.ctx.loaded_ops))
        self.raise_error(f"unknown op {name[:100]!r}{advice}", max(self.text.rfind(name, 0, self.pos), 0))

    def _read_type(self) -> Any:
        with located(self):
            type_ = self._nested(super().parse_optional_type)
            # Equal types become one object, as they are in a program that was never text.
            return tensor_type(*tensor_of(type_)) if isinstance(type_, TensorType | DistTensorType) else type_

    def _once(self, pattern: re.Pattern[str], parse: Callable[[], T]) -> T:
        if (match := pattern.match(self.text, self.pos, self.pos + 1000)) is None:
            return parse()
        if match[0] in self.known:
            self._resume_from(match.end())
            return self.known[match[0]]
        value = parse()
        if self.pos >= match.end() and not self.text[match.end() : self.pos].strip():
            self.known[match[0]] = value
        return value

    def _nested(self, parse: Callable[[], T]) -> T:
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.raise_error(_TOO_DEEP)
        value = parse()
        self.depth -= 1
        return value

    def _error(self, message: str, offset: int) -> ShardirError:
        message = message if len(message) < 500 else message[:500] + "..."
        return ShardirError(message, _position(self.text, offset, self.file.data, self.first_line))


def _position(text: str, offset: int, name: str, first_line: int) -> str:
    line, column = first_line + text.count("\n", 0, offset), offset - text.rfind("\n", 0, offset)
    return f"{name}:{line}:{column}"
