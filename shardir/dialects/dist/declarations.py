"""The ops at the top level of a module that declare its mesh and its state.

State is a tensor that lives from one step to the next. `state.py` has the ops that read and write
it.
"""

from __future__ import annotations

from typing import NamedTuple, Self

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute
from xdsl.irdl import attr_def, opt_attr_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.attributes import from_attr, to_attr, to_attrs
from shardir.dialects.base import DeclaredOp, declared_op
from shardir.dialects.constraints import Expect, flag, instance_of, list_of, text
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import TENSOR, MeshAttr, Tensor, tensor_of
from shardir.dialects.syntax import print_attrs_and_types
from shardir.support.errors import ShardirError

ROLES = {
    "parameter": "a weight, trained or frozen",
    "buffer": "a buffer of the model's state dict",
    "captured": (
        "a tensor from outside the model, such as a teacher's weight; it may change between steps"
    ),
    "constant": "made by @startup and never saved, as a non-persistent buffer is",
    "master": "the fp32 copy of a low-precision parameter",
    "moment": "an optimizer's running average, shaped as its parameter",
    "counter": "a scalar such as a step count or the loss scale",
}
"""The roles that a state may have, each with its meaning."""


@declared_op
class MeshOp(DeclaredOp):
    """Declares the program's one mesh: `dist.mesh @m = <dp = 2, tp = 2> ranks [2, 0, 3, 1]`."""

    name = "dist.mesh"

    mesh_attr = attr_def(instance_of(MeshAttr, "a #dist.mesh for 'mesh'"), attr_name="mesh")

    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def of(cls, mesh: Mesh) -> Self:
        return cls.create(attributes={"mesh": MeshAttr(mesh)})

    @property
    def mesh(self) -> Mesh:
        return self.mesh_attr.data

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(MeshAttr.read(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.mesh_attr.write(printer)


class Hint(NamedTuple):
    """A request that a state's dim be split over an axis.

    It leaves to `propagate` which factor of the dim that is.
    """

    dim: int
    axis: str


def _is_hint(attr: Attribute) -> bool:
    match from_attr(attr):
        case {"dim": int(), "axis": str()}:
            return True
        case _:
            return False


@declared_op
class StateOp(DeclaredOp):
    """Declares a tensor that lives from one step to the next, with its role and its type.

    dist.state @w parameter : type {aliases = [...], hint = {dim = 0, axis = "tp"}}
    dist.state @w.master master of @w : type
    """

    name = "dist.state"

    sym_name = attr_def(text("sym_name"))
    role_attr = attr_def(text("role"), attr_name="role")
    type = attr_def(TENSOR)
    of_attr = opt_attr_def(text("of"), attr_name="of")
    aliases_attr = opt_attr_def(
        list_of(StringAttr, "a list of names for 'aliases'"), attr_name="aliases"
    )
    hint_attr = opt_attr_def(
        Expect('a hint such as {dim = 0, axis = "tp"}', _is_hint), attr_name="hint"
    )
    why_attr = opt_attr_def(text("why"), attr_name="why")
    pinned_attr = opt_attr_def(flag("pinned"), attr_name="pinned")
    host_attr = opt_attr_def(flag("host"), attr_name="host")
    layouts = opt_attr_def(LAYOUTS.constraint)

    traits = traits_def(HasParent(ModuleOp))

    @classmethod
    def declare(
        cls, symbol: str, role: str, type_: Attribute, of: str | None = None, **args: object
    ) -> Self:
        attributes: dict[str, object] = {"sym_name": symbol, "role": role, "type": type_}
        if of:
            attributes["of"] = of
        return cls.create(attributes=to_attrs(attributes | args))

    @property
    def symbol(self) -> str:
        return self.sym_name.data

    @property
    def role(self) -> str:
        """One of `ROLES`."""
        return self.role_attr.data

    @property
    def tensor(self) -> Tensor:
        return tensor_of(self.type)

    @property
    def of(self) -> str | None:
        """The parameter that a master, a moment or a counter belongs to."""
        return self.arg("of")

    @property
    def aliases(self) -> tuple[str, ...]:
        """The other names of a tied weight, which is one state."""
        return self.arg("aliases", ())

    @property
    def hint(self) -> Hint | None:
        entries = self.arg("hint")
        return None if entries is None else Hint(entries["dim"], entries["axis"])

    @hint.setter
    def hint(self, hint: Hint | None) -> None:
        self.hint_attr = None if hint is None else to_attr(hint._asdict())

    @property
    def why(self) -> str | None:
        """The reason for the layout, which the report shows."""
        return self.arg("why")

    @why.setter
    def why(self, reason: str) -> None:
        self.why_attr = StringAttr(reason)

    @property
    def is_pinned(self) -> bool:
        """Whether an earlier program has made this state.

        Its layout is then fixed, and @startup leaves it out.
        """
        return bool(self.arg("pinned"))

    def pin(self) -> None:
        self.attributes["pinned"] = to_attr(True)

    @property
    def is_on_host(self) -> bool:
        """Whether the state rests in the host's memory, from where a step fetches it."""
        return "host" in self.attributes and bool(self.arg("host"))

    def move_to_host(self) -> None:
        self.attributes["host"] = to_attr(True)

    def check(self) -> None:
        if self.role not in ROLES:
            raise ShardirError(f"unknown role {self.role!r}; the choices are {', '.join(ROLES)}")
        layout = self.tensor.layout
        if layout and layout.partial:
            raise ShardirError(f"state cannot be partial, but @{self.symbol} is {layout}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name().data
        role = parser.parse_identifier()
        of = parser.parse_symbol_name().data if parser.parse_optional_keyword("of") else None
        parser.parse_punctuation(":")
        op = cls.declare(symbol, role, parser.parse_type(), of)
        op.attributes |= parser.parse_optional_attr_dict()
        parser.attribute_aliases[f"state {symbol}"] = op.type  # for `declared_type`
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
        print_attrs_and_types(printer, self, printed=("sym_name", "role", "of", "type"))


def declared_type(parser: Parser, symbol: str) -> Attribute:
    """Returns the type of a state that the parser has already read."""
    type_ = parser.attribute_aliases.get(f"state {symbol}")
    if type_ is None:
        parser.raise_error(
            f"unknown state @{symbol}; declare it with dist.state before its first use"
        )
    return type_


def mesh_of(module: ModuleOp) -> Mesh:
    """Returns a program's mesh, or raises if it has none."""
    for op in module.ops:
        if isinstance(op, MeshOp):
            return op.mesh
    raise ShardirError("the program has no mesh; declare one with dist.mesh, or pass --mesh")
