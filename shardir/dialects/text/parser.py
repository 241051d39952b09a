"""Parses text into a module.

Whatever the text, the outcome is a verified module or a `ShardirError` with a position.
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects.builtin import (
    FileLineColLoc,
    IntAttr,
    IntegerType,
    ModuleOp,
    StringAttr,
    TensorType,
)
from xdsl.ir import Attribute, Operation, TypeAttribute
from xdsl.parser import Parser, ParserState
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input

from shardir.dialects.context import make_context
from shardir.dialects.dist.notation import located
from shardir.dialects.dist.symbols import SymbolOp
from shardir.dialects.dist.types import DistTensorType, open_layout_of, tensor_of, tensor_type
from shardir.dialects.text.lexer import STRING, Lexer
from shardir.dialects.text.limits import TOO_DEEP, check_limits, position
from shardir.dialects.verifier import check_version, verify
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError, did_you_mean

MAX_BYTES = 1 << 31
MAX_SPLAT_ELEMENTS = 1 << 26
"""For all of a file's `dense<0.0>` constants together, since each one is expanded in memory."""
MAX_INTEGER_BITS = (1 << 24) - 1
"""As in MLIR. xDSL checks a value against 2 to the power of its type's width."""

T = TypeVar("T")

# These find the extent of a type or a dictionary without parsing it, for `_Reader._cached`.
_TYPE = re.compile(r"(?:!dist\.)?tensor<[^<>\n]*+(?:<[^<>\n]*+>)?>")
_DICT = re.compile(rf'\{{(?:[^{{}}"\n]++|{STRING})*+\}}')
_UNKNOWN_OP = re.compile(r"Operation (.*) is not registered", re.DOTALL)
_VERSION = re.compile(
    r"(?:builtin\.)?module\s++attributes\s*+\{[^\n]*?shardir\.version = (\d{1,9})\b"
)
_SYMBOL_IN_HEADER = re.compile(r"module\s++attributes\s*+\{[^\n]*?#dist\.expr")
_SYMBOL = re.compile(r"^[ \t]*+dist\.symbol\b", re.MULTILINE)


def parse_module(source: str | bytes, name: str = "<input>", first_line: int = 1) -> ModuleOp:
    """Parses and verifies a program.

    `name` and `first_line` place the text in its file, for errors.
    """
    text = decode(source, name)
    if version := _VERSION.search(text, 0, 1 << 20):  # a newer format may not even parse
        check_version(int(version[1]), position(text, version.start(1), name, first_line))
    check_limits(text, name, first_line)
    with no_collection():
        module = _Reader(text, name, first_line).read()
        verify(module)
    return module


def decode(source: str | bytes, name: str) -> str:
    """Returns the text of a file, with no byte order mark and with plain line ends."""
    if not isinstance(source, str | bytes):
        raise ShardirError(f"expected the text of a program, but got a {type(source).__name__}")
    check_size(len(source), name)
    if isinstance(source, bytes):
        try:
            source = source.decode(json.detect_encoding(source))
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            raise ShardirError(
                "the file is not UTF-8 text", position(before, len(before), name)
            ) from None
    return source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ShardirError(
            f"the input is too large: the limit is {MAX_BYTES >> 30} GiB", f"{name}:1:1"
        )


class _Reader(Parser):
    """xDSL's parser, which also records each op's position and caches what repeats.

    Measured on a compiled Llama-3-8B, parsing takes twice as long without the cache of types, and
    1.25 times as long without that of dictionaries.
    """

    def __init__(self, text: str, name: str, first_line: int) -> None:
        # `read` sets the real input. The first token is lexed at once, and that may fail.
        super().__init__(make_context(), "", name)
        self.text = text
        self.file = StringAttr(name)
        self.first_line = first_line
        self.line = first_line
        self.column = 1
        self.counted_to = 0
        """The offset whose position `line` and `column` are."""
        self.parsed: dict[str, Any] = {}
        """The types and dictionaries that were parsed so far, by their text."""
        self.elements_left = len(text) + MAX_SPLAT_ELEMENTS
        """How many more elements the file's dense constants may have."""

    def read(self) -> ModuleOp:
        """Parses the whole text, and turns any failure into a `ShardirError` with a position."""
        try:
            self._parser_state = ParserState(Lexer(Input(self.text, self.file.data)))
            if self.pos >= len(self.text):
                self.raise_error("the input is empty; expected a program", 0)
            if _SYMBOL_IN_HEADER.search(self.text, 0, 1 << 20):
                self._declare_symbols()
            module = self.parse_module()
        except ParseError as error:
            raise self._reworded(error) from None
        except RecursionError:
            raise self._error(TOO_DEEP, self.pos) from None
        except ShardirError as error:
            raise self._error(error.message, self.pos) from None
        except Exception as error:  # on malformed attributes, xDSL raises many other kinds
            reason = str(error).strip() or type(error).__name__
            raise self._error(f"malformed IR: {reason.splitlines()[0]}", self.pos) from None
        if not isinstance(module.location, FileLineColLoc):
            module.location = FileLineColLoc(self.file, IntAttr(self.first_line), IntAttr(1))
        return module

    def _declare_symbols(self) -> None:
        """Reads the symbols ahead, for a module whose own attributes use one."""
        for declaration in _SYMBOL.finditer(self.text):
            self._resume_from(declaration.end())
            SymbolOp.parse(self)
        self._resume_from(0)

    def parse_operation(self) -> Operation:
        location = self._location()
        op = super().parse_operation()
        op.location = location
        return op

    def parse_optional_attr_dict(self) -> dict[str, Attribute]:
        return dict(self._cached(_DICT, super().parse_optional_attr_dict))  # each op gets a copy

    def parse_optional_type(self) -> TypeAttribute | None:
        return self._cached(_TYPE, self._interned_type)

    def _parse_dense_literal_type(self) -> Any:
        """Reads the type of a dense constant, and refuses one that is too large.

        This overrides a private method, since no public one runs between reading
        `dense<0.0> : tensor<1000000x1000000xf32>` and allocating 8 TB.
        """
        start = self.pos
        type_ = super()._parse_dense_literal_type()
        self.elements_left -= math.prod(type_.get_shape())
        if self.elements_left < 0:
            self.raise_error("the constant is too large to expand; use aten.full", start)
        return type_

    def _interned_type(self) -> Any:
        """Reads a type. Equal tensor types become one object, as in a program that was traced."""
        with located(self):
            type_ = super().parse_optional_type()
            if isinstance(type_, IntegerType) and type_.bitwidth > MAX_INTEGER_BITS:
                raise ShardirError(
                    f"the integer type is too wide: the limit is {MAX_INTEGER_BITS} bits"
                )
            if isinstance(type_, TensorType | DistTensorType) and not open_layout_of(type_):
                return tensor_type(*tensor_of(type_))
            return type_

    def _cached(self, pattern: re.Pattern[str], parse: Callable[[], T]) -> T:
        """Returns what `parse` gives, without calling it if the same text was parsed before.

        `pattern` finds that text at the parser's position.
        """
        match = pattern.match(self.text, self.pos, self.pos + 1000)
        if match is None:
            return parse()
        if match[0] in self.parsed:
            self._resume_from(match.end())
            return self.parsed[match[0]]
        value = parse()
        # The pattern only guesses at the extent, so the parser must have read just that text.
        if self.pos >= match.end() and not self.text[match.end() : self.pos].strip():
            self.parsed[match[0]] = value
        return value

    def _location(self) -> FileLineColLoc:
        """Returns the position of the next token.

        Lines are counted from the op before, or parsing would be quadratic.
        """
        start = self.pos
        self.line += self.text.count("\n", self.counted_to, start)
        line_start = self.text.rfind("\n", self.counted_to, start)
        if line_start >= 0:
            self.column = start - line_start
        else:
            self.column += start - self.counted_to
        self.counted_to = start
        return FileLineColLoc.new((self.file, IntAttr(self.line), IntAttr(self.column)))

    def _reworded(self, error: ParseError) -> ShardirError:
        """Returns xDSL's parse error as a `ShardirError`, in words that suit a user."""
        if unknown := _UNKNOWN_OP.fullmatch(error.msg):
            name = unknown[1][:100]
            advice = did_you_mean(name, (op.name for op in self.ctx.loaded_ops))
            offset = max(self.text.rfind(unknown[1], 0, self.pos), 0)
            return self._error(f"unknown op {name!r}{advice}", offset)
        message = error.msg.replace("Could not parse entire input!", "expected an op")
        return self._error(message, error.span.start)

    def _error(self, message: str, offset: int) -> ShardirError:
        message = message if len(message) < 500 else message[:500] + "..."
        return ShardirError(message, position(self.text, offset, self.file.data, self.first_line))
