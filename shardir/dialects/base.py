"""The base classes of ops.

All ops derive from `BaseOp`: those of `dist` and `optim` through `DeclaredOp`, and those of `aten`
through `Op`. `CallSyntax` is a mixin that gives either kind a text form.
"""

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
from shardir.support.errors import ShardirError


class _PlainInstanceCheck(ABCMeta):
    """Gives `isinstance` the speed that it has for ordinary classes, since passes spend much of
    their time in it.

    An abstract base class also looks for registered virtual subclasses, in Python, and an op has
    none.
    """

    __instancecheck__ = type.__instancecheck__


class BaseOp(Operation, metaclass=_PlainInstanceCheck):
    """An op of a shardir dialect. None has regions, successors or properties."""

    @property
    def args(self) -> dict[str, Any]:
        """All attributes except `origin`, as Python values."""
        return {name: from_attr(attr) for name, attr in self.attributes.items() if name != "origin"}

    def arg(self, name: str, default: Any = None) -> Any:
        """Returns one attribute as a Python value, or `default` if the op lacks it."""
        return from_attr(self.attributes[name]) if name in self.attributes else default

    def check(self) -> None:
        """Raises a `ShardirError` if the op is malformed.

        Subclasses check here what their declarations cannot express.
        """

    def verify_(self) -> None:
        if self.regions or self.successors or self.properties:
            raise VerifyException("expected no regions, successors or properties")
        verify_annotations(self)
        try:
            self.check()
        except ShardirError as error:
            raise VerifyException(error.message) from None


class CallSyntax(BaseOp):
    """Parses and prints an op in the form of a function call.

    %y = aten.gelu(%x) {approximate = "none"} : tensor<8xf32>
    """

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: read_operand(parser)
        )
        attributes = parser.parse_optional_attr_dict()
        return cls.create(operands=operands, result_types=read_types(parser), attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_operands(self.operands)
        print_attrs_and_types(printer, self)


class Op(CallSyntax):
    """An op without an IRDL declaration, as the `aten` ops are.

    PyTorch's schema declares an ATen op's arguments, and its sharding rule checks its shapes, so
    IRDL could only say "some tensors".
    """

    traits: ClassVar[OpTraits] = OpTraits(tuple)

    @classmethod
    def build(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], /, **args: object
    ) -> Self:
        """Makes an op whose attributes are `args`, given as Python values."""
        return cls.create(operands=operands, result_types=types, attributes=to_attrs(args))


class DeclaredOp(BaseOp, IRDLOperation):
    """An op whose operands, results, attributes and traits are declared in IRDL.

    Decorate it with `declared_op`.
    """

    def __post_init__(self) -> None:
        """Skips IRDL's slow search for attributes with default values, of which we declare none."""

    @classmethod
    def build(cls, *positional: Any, **args: Any) -> Self:
        """Makes an op from `(operands, types, **args)`, as `Op.build` does.

        With keywords alone it is xDSL's `build`, which this method overrides.
        """
        if not positional:
            return super().build(**args)
        operands, types = positional
        return cls.create(operands=operands, result_types=types, attributes=to_attrs(args))


DeclaredOpT = TypeVar("DeclaredOpT", bound=DeclaredOp)


def declared_op(cls: type[DeclaredOpT]) -> type[DeclaredOpT]:
    """Defines an op from its IRDL declaration, as `irdl_op_definition` does.

    In addition, a constraint that fails while its `assembly_format` is parsed is reported at the
    op's position in the text.
    """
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
