"""IRDL constraints whose errors say in words what was expected."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr
from xdsl.ir import Attribute
from xdsl.irdl import AttrConstraint, VerificationContext
from xdsl.utils.exceptions import VerifyException

AttributeT = TypeVar("AttributeT", bound=Attribute, covariant=True)


@dataclass(frozen=True)
class Expect(AttrConstraint[AttributeT]):
    """A constraint that holds for the attributes for which `accepts` is true.

    `description` completes the error's sentence "expected ...".
    """

    description: str
    accepts: Callable[[Attribute], bool]

    def verify(self, attr: Attribute, constraint_context: VerificationContext) -> None:
        if not self.accepts(attr):
            raise VerifyException(f"expected {self.description}, not {attr!s:.100}")

    def mapping_type_vars(self, type_var_mapping: Mapping[Any, Any]) -> Self:
        return self


def instance_of(kind: type[AttributeT], description: str) -> Expect[AttributeT]:
    return Expect(description, lambda attr: isinstance(attr, kind))


def list_of(kind: type, description: str) -> Expect[ArrayAttr[Attribute]]:
    def accepts(attr: Attribute) -> bool:
        return isinstance(attr, ArrayAttr) and all(isinstance(item, kind) for item in attr)

    return Expect(description, accepts)


def flag(name: str) -> Expect[IntegerAttr]:
    return instance_of(IntegerAttr, f"true or false for {name!r}")


def integer(name: str) -> Expect[IntegerAttr]:
    return instance_of(IntegerAttr, f"an integer for {name!r}")


def text(name: str) -> Expect[StringAttr]:
    return instance_of(StringAttr, f"a string for {name!r}")
