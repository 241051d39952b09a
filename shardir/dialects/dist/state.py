"""The ops that read and write state, which `declarations.py` declares."""

from typing import Self

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import attr_def, operand_def, opt_attr_def, result_def, traits_def
from xdsl.irdl.declarative_assembly_format import ParsingState, TypeDirective, irdl_custom_directive
from xdsl.parser import Parser
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.attributes import symbol_ref
from shardir.dialects.base import DeclaredOp, declared_op
from shardir.dialects.constraints import instance_of
from shardir.dialects.dist.declarations import MeshOp as MeshOp
from shardir.dialects.dist.declarations import StateOp as StateOp
from shardir.dialects.dist.declarations import declared_type
from shardir.dialects.dist.types import TENSOR
from shardir.dialects.syntax import Operand, ResultType

STATE_NAME = instance_of(SymbolRefAttr, "the name of a state, such as @w")


@irdl_custom_directive
class StateType(ResultType):
    """Reads `: type` as `ResultType` does, but assumes the state's type if it is left out."""

    type: TypeDirective

    def default(self, parser: Parser, state: ParsingState) -> list[Attribute]:
        name = state.attributes["state"]
        STATE_NAME.verify(name, state.context)
        assert isinstance(name, SymbolRefAttr)
        return [declared_type(parser, name.root_reference.data)]


class StateAccess(DeclaredOp):
    """An op that reads or writes the state that its attribute `state` names."""

    state = attr_def(STATE_NAME)
    layouts = opt_attr_def(LAYOUTS.constraint)

    @property
    def symbol(self) -> str:
        return self.state.root_reference.data


class StateRead(StateAccess):
    """The base of the ops whose result is the value of a state."""

    result = result_def(TENSOR)

    traits = traits_def(MemoryReadEffect())
    assembly_format = "$state attr-dict custom<StateType>(type($result))"
    custom_directives = (StateType,)

    @classmethod
    def of(cls, symbol: str, type_: Attribute) -> Self:
        return cls.create(result_types=[type_], attributes={"state": symbol_ref(symbol)})


class StateWrite(StateAccess):
    """The base of the ops that write their operand to a state."""

    value = operand_def(TENSOR)

    traits = traits_def(MemoryWriteEffect())
    custom_directives = (Operand,)

    @classmethod
    def of(cls, value: SSAValue, symbol: str) -> Self:
        return cls.create(operands=[value], attributes={"state": symbol_ref(symbol)})


@declared_op
class LoadOp(StateRead):
    """Gives a state's value as it was when the step began: `%w = dist.load @w`."""

    name = "dist.load"


@declared_op
class GivenOp(StateRead):
    """Gives @startup the tensor that the caller supplies under a name: `dist.given @w : type`.

    It may have any layout, since each rank reads only its own part. Its dtype may differ from the
    state's.
    """

    name = "dist.given"


@declared_op
class StoreOp(StateWrite):
    """Sets a state's value for the next step: `dist.store %next to @w`."""

    name = "dist.store"
    assembly_format = "custom<Operand>($value, type($value)) `to` $state attr-dict"


@declared_op
class PersistOp(StateWrite):
    """Marks a value of @startup as a state's first one: `dist.persist %init as @w`.

    That is called the state's persistable value.
    """

    name = "dist.persist"
    assembly_format = "custom<Operand>($value, type($value)) `as` $state attr-dict"
