"""The mesh declaration, and state: what lives from one step to the next."""

from __future__ import annotations

from typing import ClassVar, Self

from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect

from shardir.dialects.attributes import to_attr
from shardir.dialects.base import Op, read_operand, read_types
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import MeshAttr, Tensor, tensor_of
from shardir.errors import ShardirError

ROLES = {
    "parameter": "a weight, trained or frozen",
    "buffer": "a buffer of the model's state dict",
    "constant": "made by @startup and never saved, as a non-persistent buffer is",
    "master": "the fp32 copy of a low-precision parameter",
    "moment": "an optimizer's running average, shaped as its parameter",
    "counter": "a scalar such as a step count or the loss scale",
}


class MeshOp(Op):
    """`dist.mesh @m = <dp = 2, tp = 2> ranks [2, 0, 3, 1]`"""

    name = "dist.mesh"

    @property
    def mesh(self) -> Mesh:
        attr = self.attributes.get("mesh")
        if not isinstance(attr, MeshAttr):
            raise ShardirError("expected a #dist.mesh attribute called 'mesh'")
        return attr.data

    def check(self) -> None:
        self.expect(operands=0, results=0)
        _ = self.mesh

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.build([], [], mesh=MeshAttr(MeshAttr.read(parser)))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        MeshAttr(self.mesh).write(printer)


class StateOp(Op):
    """`dist.state @w.master master of @w : type {aliases = [...], hint = {dim = 0, axis = "tp"}}`

    Tied weights are one state, whose other names are its `aliases`. A `hint` asks for a dim to be
    split over an axis, and leaves the factoring to `propagate`.
    """

    name = "dist.state"

    @classmethod
    def declare(cls, symbol: str, role: str, type_: Attribute, of: str | None = None, **args: object) -> Self:
        return cls.build([], [], sym_name=symbol, role=role, type=type_, **({"of": of} if of else {}), **args)

    @property
    def symbol(self) -> str:
        return self.arg("sym_name")

    @property
    def role(self) -> str:
        return self.arg("role")

    @property
    def of(self) -> str | None:
        """The parameter that a master, a moment or a counter belongs to."""
        return self.arg("of")

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.arg("aliases", ())

    @property
    def is_pinned(self) -> bool:
        """Whether an earlier program has made this state, so that its layout is fixed and @startup leaves it out."""
        return bool(self.arg("pinned"))

    def pin(self) -> None:
        self.attributes["pinned"] = to_attr(True)

    @property
    def type(self) -> Attribute:
        return self.attributes["type"]

    @type.setter
    def type(self, type_: Attribute) -> None:
        self.attributes["type"] = type_

    @property
    def tensor(self) -> Tensor:
        return tensor_of(self.type)

    def check(self) -> None:
        self.expect(operands=0, results=0)
        if not isinstance(self.symbol, str) or "type" not in self.attributes:
            raise ShardirError("expected a name and a type")
        if not isinstance(self.role, str) or self.role not in ROLES:
            raise ShardirError(f"unknown role {self.role!r}; the choices are {', '.join(ROLES)}")
        if not isinstance(self.aliases, tuple) or not all(isinstance(n, str) for n in (*self.aliases, self.of or "")):
            raise ShardirError("'of' is a name, and 'aliases' a list of names")
        if (layout := self.tensor.layout) and layout.partial:
            raise ShardirError(f"state cannot be partial, but @{self.symbol} is {layout}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol, role = parser.parse_symbol_name().data, parser.parse_identifier()
        of = parser.parse_symbol_name().data if parser.parse_optional_keyword("of") else None
        parser.parse_punctuation(":")
        op = cls.declare(symbol, role, parser.parse_type(), of)
        op.attributes |= parser.parse_optional_attr_dict()
        parser.attribute_aliases[f"state {symbol}"] = op.type  # so that a load may leave out its type
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        printer.print_string(f" {self.role}")
        if self.of:
            printer.print_string(" of ")
            printer.print_symbol_name(self.of)
        printer.print_string(" : ")
        printer.print_attribute(self.type)
        self.print_tail(printer, "sym_name", "role", "of", "type")


class StateAccess(Op):
    """An op that names a state."""

    @property
    def symbol(self) -> str:
        attr = self.attributes.get("state")
        if not isinstance(attr, SymbolRefAttr):
            raise ShardirError("expected the name of a state")
        return attr.root_reference.data


class StateRead(StateAccess):
    traits = traits_def(MemoryReadEffect())

    @classmethod
    def of(cls, symbol: str, type_: Attribute) -> Self:
        return cls.build([], [type_], state=SymbolRefAttr(symbol))

    def check(self) -> None:
        self.expect(operands=0, results=1)
        _ = self.symbol

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name()
        attributes = {"state": SymbolRefAttr(symbol), **parser.parse_optional_attr_dict()}
        return cls.create(result_types=read_types(parser) or [_declared_type(parser, symbol)], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        self.print_tail(printer, "state")


class StateWrite(StateAccess):
    preposition: ClassVar[str]

    @classmethod
    def of(cls, value: SSAValue, symbol: str) -> Self:
        return cls.build([value], [], state=SymbolRefAttr(symbol))

    def check(self) -> None:
        self.expect(operands=1, results=0)
        _ = self.symbol

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        value = read_operand(parser)
        parser.parse_keyword(cls.preposition)
        op = cls.of(value, parser.parse_symbol_name().data)
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.operands[0])
        printer.print_string(f" {self.preposition} ")
        printer.print_symbol_name(self.symbol)
        self.print_tail(printer, "state")


class LoadOp(StateRead):
    """`%w = dist.load @w`: the state as it was when the step began."""

    name = "dist.load"


class GivenOp(StateRead):
    """`%w = dist.given @w : type`, in @startup: the tensor that the caller supplies under this name.

    It may have any layout, since each rank reads only its own part, and another dtype than the state.
    """

    name = "dist.given"


class StoreOp(StateWrite):
    """`dist.store %next to @w`: the state for the next step."""

    name = "dist.store"
    preposition = "to"


class PersistOp(StateWrite):
    """`dist.persist %init as @w`, in @startup: the persistable mark, on the state's first value."""

    name = "dist.persist"
    preposition = "as"


def _declared_type(parser: Parser, symbol: StringAttr) -> Attribute:
    if (type_ := parser.attribute_aliases.get(f"state {symbol.data}")) is None:
        parser.raise_error(f"unknown state @{symbol.data}; declare it with dist.state before its first use")
    return type_
