"""Records where in the model an op came from, and makes errors that say so."""

from enum import StrEnum
from itertools import accumulate
from typing import NamedTuple

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Data, Operation
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from shardir.support.errors import ShardirError

ORIGIN = "origin"
"""The name under which an op keeps its `OriginAttr`."""


class Phase(StrEnum):
    """The parts of a training step, in order."""

    FORWARD = "forward"
    BACKWARD = "backward"
    """Includes the forward ops that `recompute` repeats."""
    UPDATE = "update"
    """All that follows the gradients: their norm, clipping, loss scaling and the optimizer."""


class Origin(NamedTuple):
    """An op's phase, with the module and the source line of the model that it came from.

    A backward op has the module and the line of the forward op that it differentiates.
    """

    phase: Phase = Phase.FORWARD
    module: str = ""
    file: str = ""
    line: int = 0


@irdl_attr_definition
class OriginAttr(Data[Origin]):
    """An `Origin` as an attribute, which an op keeps under the name `origin`.

    #dist.origin<backward "model.layers.0.mlp" "modeling_llama.py":184>

    The position may also be an MLIR location, or an alias of one, such as `#loc3`.
    """

    name = "dist.origin"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Origin:
        with parser.in_angle_brackets():
            phase = next((phase for phase in Phase if parser.parse_optional_keyword(phase)), None)
            if phase is None:
                parser.raise_error("expected a phase: forward, backward or update")
            module = parser.parse_optional_str_literal() or ""
            if (file := parser.parse_optional_str_literal()) is not None:
                parser.parse_punctuation(":")
                return Origin(phase, module, file, parser.parse_integer())
            match parser.parse_optional_attribute():
                case None:
                    return Origin(phase, module)
                case FileLineColLoc() as at:
                    return Origin(phase, module, at.filename.data, at.line.data)
                case _:
                    parser.raise_error('expected a position, such as "model.py":12')

    def print_parameter(self, printer: Printer) -> None:
        phase, module, file, line = self.data
        with printer.in_angle_brackets():
            printer.print_string(phase)
            if module or file:
                printer.print_string(" ")
                printer.print_string_literal(module)
            if alias := getattr(printer, "positions", {}).get((file, line)):
                printer.print_string(f" {alias}")
            elif file:
                printer.print_string(" ")
                printer.print_string_literal(file)
                printer.print_string(f":{line}")


def origin_of(op: Operation) -> Origin:
    """Returns an op's phase, module and source line. Without any, it is of the forward phase."""
    attr = op.attributes.get(ORIGIN)
    return attr.data if isinstance(attr, OriginAttr) else Origin()


def phase_of(op: Operation) -> Phase:
    """Returns the part of the step that an op belongs to."""
    return origin_of(op).phase


def set_origin(op: Operation, origin: Origin) -> None:
    """Gives an op a phase, a module and a source line."""
    op.attributes[ORIGIN] = OriginAttr(origin)


def enclosing_modules(module: str) -> list[str]:
    """Returns a module's name after those of its parents: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(accumulate(module.split("."), "{}.{}".format)) if module else []


def position_of(op: Operation) -> str | None:
    """Returns the op's place in the `.mlir` file that it came from, or else in the model's
    source."""
    if isinstance(at := op.location, FileLineColLoc):
        return f"{at.filename.data}:{at.line.data}:{at.column.data}"
    origin = origin_of(op)
    return f"{origin.file}:{origin.line}" if origin.file else None


def error_at(op: Operation, message: str) -> ShardirError:
    """Returns an error that names the op's position and its module."""
    module = origin_of(op).module
    if module:
        message += f" (in module {module!r})"
    return ShardirError(message, position_of(op))
