"""A file that MLIR has parsed: its function, its positions and its embedded data."""

import re
from functools import cached_property
from typing import Any

from shardir.dialects.text.limits import MAX_NESTING, check_limits
from shardir.errors import ShardirError
from shardir.frontend.torch_dialect.arguments import argument_sizes
from shardir.frontend.torch_dialect.reader import mlir
from shardir.frontend.torch_dialect.symbols import Sizes

_BYTECODE = b"ML\xefR"
OWN_FILE = "-"
"""What MLIR calls the text that it parses."""

_RESOURCE = re.compile(r'^ *"?([^\s"]+)"?: "0x[0-9A-F]{8}([0-9A-F]*)"', re.MULTILINE)


def _parse(data: bytes, filename: str) -> Any:
    if not data.startswith(_BYTECODE):
        check_limits(data.decode("latin-1"), filename)  # MLIR's parser has none, and would take the process down
    try:
        return mlir.Module.parse(data)
    except mlir.MLIRError as error:
        first = next(iter(error.error_diagnostics), None)
        # The bindings give a diagnostic's location no fields.
        at = re.fullmatch(rf'loc\("{OWN_FILE}":([1-9]\d*:\d+)\)', str(first and first.location))
        where = f"{filename}:{at[1] if at else '1:1'}"
        raise ShardirError(first.message if first else "torch-mlir cannot read this file", where) from None


def source_position(location: Any) -> tuple[str, int, int] | None:
    for _ in range(MAX_NESTING):
        if hasattr(location, "filename"):
            return location.filename, location.start_line, location.start_col
        location = getattr(location, "callee", None) or getattr(location, "child_loc", None)
    return None


class File:
    """What stays the same each time that the file is read."""

    def __init__(self, data: bytes, name: str) -> None:
        self.module, self.name = _parse(data, name), name
        functions = [op.operation for op in self.module.body.operations if op.operation.name == "func.func"]
        defined = {f.attributes["sym_name"].value: f for f in functions if len(f.regions[0].blocks)}
        if len(defined) != 1 and "main" not in defined:
            message = f"expected one function, or one called @main, but the file has {len(defined)}"
            raise ShardirError(message, f"{name}:1:1")
        self.function = defined.get("main") or next(iter(defined.values()))

    def sizes(self) -> Sizes:
        try:
            return argument_sizes(self.function.regions[0].blocks[0])
        except ShardirError as error:
            raise ShardirError(error.message, self.where(self.function) or f"{self.name}:1:1") from None

    def where(self, op: Any) -> str | None:
        file, line, column = source_position(op.location) or ("", 0, 0)
        return f"{self.name}:{line}:{column}" if file == OWN_FILE else None

    @cached_property
    def resources(self) -> dict[str, str]:
        """The embedded weights by name. They are read from the printed module, since the bindings cannot reach them."""
        return dict(_RESOURCE.findall(self.module.operation.get_asm().rpartition("{-#")[2]))
