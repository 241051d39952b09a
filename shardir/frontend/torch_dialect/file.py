"""Parses a file with MLIR, and finds its function, its ops' positions and its embedded data."""

import re
from functools import cached_property
from typing import Any

from shardir.dialects.text.limits import MAX_NESTING, check_limits
from shardir.frontend.torch_dialect.arguments import argument_sizes
from shardir.frontend.torch_dialect.bindings import mlir
from shardir.frontend.torch_dialect.size_search import ArgumentSizes
from shardir.support.errors import ShardirError

_BYTECODE = b"ML\xefR"
OWN_FILE = "-"
"""What MLIR calls the text that it parses."""

_RESOURCE = re.compile(r'^ *"?([^\s"]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.MULTILINE)
"""A blob's name and its bytes in hex. The first four bytes hold its alignment."""


def _parse(data: bytes, filename: str) -> Any:
    if not data.startswith(_BYTECODE):
        # MLIR's parser has no limits of its own, and would take the process down.
        check_limits(data.decode("latin-1"), filename)
    try:
        return mlir.Module.parse(data)
    except mlir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        # The bindings give a diagnostic's location no fields.
        at = re.fullmatch(rf'loc\("{OWN_FILE}":([1-9]\d*:\d+)\)', str(first and first.location))
        where = f"{filename}:{at[1] if at else '1:1'}"
        message = first.message if first else "torch-mlir cannot read this file"
        raise ShardirError(message, where) from None


def source_position(location: Any) -> tuple[str, int, int] | None:
    """Returns the file, line and column in an MLIR location, which calls and names may wrap."""
    for _ in range(MAX_NESTING):
        if hasattr(location, "filename"):
            return location.filename, location.start_line, location.start_col
        location = getattr(location, "callee", None) or getattr(location, "child_loc", None)
    return None


class ParsedFile:
    """A file that MLIR has parsed once, and that may be read many times with different sizes."""

    def __init__(self, data: bytes, name: str) -> None:
        self.module = _parse(data, name)
        self.name = name
        ops = (view.operation for view in self.module.body.operations)
        functions = [op for op in ops if op.name == "func.func"]
        defined = {f.attributes["sym_name"].value: f for f in functions if len(f.regions[0].blocks)}
        if len(defined) != 1 and "main" not in defined:
            message = f"expected one function, or one called @main, but the file has {len(defined)}"
            raise ShardirError(message, f"{name}:1:1")
        self.function = defined.get("main") or next(iter(defined.values()))

    def sizes(self) -> ArgumentSizes:
        """Returns the shapes of the function's arguments, as far as the file states them."""
        try:
            return argument_sizes(self.function.regions[0].blocks[0])
        except ShardirError as error:
            where = self.where(self.function) or f"{self.name}:1:1"
            raise ShardirError(error.message, where) from None

    def where(self, op: Any) -> str | None:
        """Returns an op's place in this file, or None if its location is in another."""
        file, line, column = source_position(op.location) or ("", 0, 0)
        return f"{self.name}:{line}:{column}" if file == OWN_FILE else None

    @cached_property
    def resources(self) -> dict[str, str]:
        """The embedded weights by name, in hex."""
        # The bindings cannot reach them, so they are read from the end of the printed module.
        trailer = self.module.operation.get_asm().rpartition("{-#")[2]
        return dict(_RESOURCE.findall(trailer))
