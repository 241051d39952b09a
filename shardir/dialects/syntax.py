"""The pieces of syntax that ops share, as functions and as directives for `assembly_format`.

Unlike most MLIR ops, these never repeat an operand's type, since a type with a layout is long.
"""

from collections.abc import Container

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    CustomDirective,
    OperandVariable,
    ParsingState,
    PrintingState,
    TypeDirective,
    irdl_custom_directive,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from shardir.dialects.attributes import print_attrs


def read_operand(parser: Parser) -> SSAValue:
    """Reads `%x`, which must have been defined already."""
    return _definition(parser, parser.parse_unresolved_operand())


def read_types(parser: Parser) -> list[Attribute]:
    """Reads `: type, type` or `: (type, type)`, if it is there."""
    if not parser.parse_optional_punctuation(":"):
        return []
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    types = types or parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    return list(types)


def print_attrs_and_types(printer: Printer, op: Operation, printed: Container[str] = ()) -> None:
    """Prints the end of an op: its attributes, except those already `printed`, and its types."""
    remaining = {name: attr for name, attr in op.attributes.items() if name not in printed}
    print_attrs(printer, remaining)
    if op.results:
        printer.print_string(" : ")
        printer.print_list(op.result_types, printer.print_attribute)


@irdl_custom_directive
class Operand(CustomDirective):
    """`custom<Operand>($x, type($x))` is `%x`, whose type is known from its definition."""

    operand: OperandVariable
    type: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        operand = parser.parse_unresolved_operand()
        self.operand.set(state, operand)
        self.type.set(state, [_definition(parser, operand).type])

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        self.operand.print(printer, state, op)


@irdl_custom_directive
class ResultType(CustomDirective):
    """`custom<ResultType>(type($y))` is `: type`, or `: (type)`."""

    type: TypeDirective

    def parse(self, parser: Parser, state: ParsingState) -> None:
        types = read_types(parser) or self.default(parser, state)
        if len(types) != 1:
            raise VerifyException("expected ':' and the type of the one result")
        self.type.set(state, types)

    def default(self, parser: Parser, state: ParsingState) -> list[Attribute]:
        """Returns the types to assume if the text gives none."""
        return []

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        printer.print_string(" : ")
        printer.print_list(self.type.get(op), printer.print_attribute)


def _definition(parser: Parser, operand: UnresolvedOperand) -> SSAValue:
    """Returns the value that an operand names. The text gives no type, so it must exist already."""
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is used before it is defined", operand.span)
    return values[operand.index]
