"""Attributes that the compiler puts on ops of any dialect. MLIR calls these discardable attributes.

Each is declared here once, with its type. The attributes of one kind of op are declared on that op.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar, overload

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import Attribute, Operation, TypeAttribute
from xdsl.irdl import VerificationContext

from shardir.dialects.attributes import from_attr, to_attr
from shardir.dialects.constraints import Expect, flag, integer, list_of, text
from shardir.dialects.sizes.syntax import ExprAttr

T = TypeVar("T")


@dataclass(frozen=True)
class Annotation(Generic[T]):
    """An optional attribute, read and written as a Python value of type `T`."""

    name: str
    constraint: Expect[Any]

    def is_on(self, op: Operation) -> bool:
        return self.name in op.attributes

    @overload
    def get(self, op: Operation) -> T | None: ...
    @overload
    def get(self, op: Operation, default: T) -> T: ...
    def get(self, op: Operation, default: Any = None) -> Any:
        attr = op.attributes.get(self.name)
        return default if attr is None else from_attr(attr)

    def set(self, op: Operation, value: T) -> None:
        op.attributes[self.name] = to_attr(value)

    def remove(self, op: Operation) -> None:
        op.attributes.pop(self.name, None)

    def verify(self, op: Operation) -> None:
        if self.is_on(op):
            self.constraint.verify(op.attributes[self.name], VerificationContext())


REPLICATED = Annotation[bool]("replicated", flag("replicated"))
"""Marks an op whose global result every rank computes.

A random op then takes the next numbers of one generator that all ranks share.
"""

SITE = Annotation[int]("site", integer("site"))
"""Tells a random op from others that look alike.

A recomputed copy keeps it, and so gets the same numbers.
"""

STREAM = Annotation[int]("stream", integer("stream"))
"""On a localized random op: equal on exactly the ranks that hold the same shard, which get the same
numbers.
"""

RNG_STATE = Annotation[str]("rng_state", text("rng_state"))
"""On a random op of @startup: the state of torch's CPU generator before the op, in hex."""

_INDEX = Expect[Attribute](
    "an integer for 'microbatch'", lambda attr: isinstance(attr, IntegerAttr | ExprAttr)
)
MICROBATCH = Annotation[int]("microbatch", _INDEX)
"""On a localized op or call: the microbatch that it works on. That may be the symbol `mb`."""

RAGGED = Annotation[bool]("ragged", flag("ragged"))
"""Marks an op that works on rows from `dist.dispatch`.

Dim 0 of its results' types is only what an even routing would give.
"""

LOSSY = Annotation[bool]("lossy", flag("lossy"))
"""Marks an `aten.to` that may round each term of a partial sum, which changes the sum.

Without it, a partial sum is reduced before it is cast to a narrower type.
"""

LAYOUTS = Annotation[tuple[Attribute, ...]](
    "layouts", list_of(TypeAttribute, "a list of types for 'layouts'")
)
"""On a localized function or `dist` op: the global types of its operands and then its results."""

BLOCK = Annotation[tuple[str, ...]]("block", list_of(StringAttr, "a list of modules for 'block'"))
"""On a block function, the modules that it is written for, and on a call, those that it runs."""

ANNOTATIONS = {
    item.name: item for item in (REPLICATED, SITE, STREAM, RNG_STATE, MICROBATCH, RAGGED, LOSSY)
}
"""The annotations that any op may have.

`LAYOUTS` is not among them, since a custom op may have an argument of that name.
"""


def verify_annotations(op: Operation) -> None:
    for name in op.attributes:
        if name in ANNOTATIONS:
            ANNOTATIONS[name].verify(op)
