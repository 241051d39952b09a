"""The base classes of ops."""

from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

from xdsl.ir import Attribute, Operation, OpTraits, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from shardir.dialects.annotations import verify_annotations
from shardir.dialects.attributes import from_attr, to_attrs
from shardir.dialects.syntax import print_attrs_and_types, read_operand, read_types
from shardir.errors import ShardirError


class _PlainInstanceCheck(ABCMeta):
    """Gives `isinstance` the speed that it has for ordinary classes, since passes spend much of their time in it.

    An abstract base class also looks for registered virtual subclasses, in Python, and an op has none.
    """

    __instancecheck__ = type.__instancecheck__


class BaseOp(Operation, metaclass=_PlainInstanceCheck):
    """An op of a shardir dialect. None has regions, successors or properties."""

    @property
    def args(self) -> dict[str, Any]:
        """The attributes but `origin`, as Python values."""
        return {name: from_attr(attr) for name, attr in self.attributes.items() if name != "origin"}

    def arg(self, name: str, default: Any = None) -> Any:
        return from_attr(self.attributes[name]) if name in self.attributes else default

    def check(self) -> None:
        """Raises a `ShardirError` if the op is malformed in a way that its declaration cannot express."""

    def verify_(self) -> None:
        if self.regions or self.successors or self.properties:
            raise VerifyException("expected no regions, successors or properties")
        verify_annotations(self)
        try:
            self.check()
        except ShardirError as error:
            raise VerifyException(error.message) from None


class CallSyntax(BaseOp):
    """An op that is written as a call: `%y = aten.gelu(%x) {approximate = "none"} : tensor<8xf32>`."""

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: read_operand(parser))
        attributes = parser.parse_optional_attr_dict()
        return cls.create(operands=operands, result_types=read_types(parser), attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        print_attrs_and_types(printer, self)


class Op(CallSyntax):
    """An op without an IRDL declaration, as the `aten` ops are.

    PyTorch's schema declares an ATen op's arguments, and its sharding rule checks its shapes, so IRDL could only say
    "some tensors".
    """

    traits: ClassVar[OpTraits] = OpTraits(tuple)

    @classmethod
    def build(cls, operands: Sequence[SSAValue], types: Sequence[Attribute], /, **args: object) -> Self:
        return cls.create(operands=operands, result_types=types, attributes=to_attrs(args))


class DeclaredOp(BaseOp, IRDLOperation):
    """An op whose operands, results, attributes and traits are declared in IRDL. Decorate it with `declared_op`."""

    @classmethod
    def build(cls, *positional: Any, **args: Any) -> Self:
        if not positional:
            return super().build(**args)
        return cls.create(operands=positional[0], result_types=positional[1], attributes=to_attrs(args))


DeclaredOpT = TypeVar("DeclaredOpT", bound=DeclaredOp)


def declared_op(cls: type[DeclaredOpT]) -> type[DeclaredOpT]:
    """As `irdl_op_definition`, but a constraint that fails while a declared syntax is parsed gets the op's position."""
    parse = irdl_op_definition(cls).parse

    def parse_with_position(parser: Parser) -> DeclaredOpT:
        start = parser.pos
        try:
            return parse(parser)
        except VerifyException as error:
            parser.raise_error(f"{cls.name}: {error}", start)

    if cls.assembly_format is not None:
        cls.parse = staticmethod(parse_with_position)  # pyright: ignore[reportAttributeAccessIssue]
    return cls
