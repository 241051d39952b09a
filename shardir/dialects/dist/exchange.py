"""The base class of the ops that communicate in order to compute.

A collective keeps a tensor's value and changes its layout. An exchange gives a new value, which
needs data from other ranks: tokens sorted by expert, or the next block of keys. A pass expands an
op into exchanges and local ops before `insert-reshards`, so the later passes order, cost and verify
them like the rest of the program.
"""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import Attribute
from xdsl.irdl import opt_attr_def, traits_def

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.attributes import to_attr
from shardir.dialects.base import CallSyntax, DeclaredOp
from shardir.dialects.constraints import flag
from shardir.dialects.dist.collective_base import (
    check_awaited,
    check_between_ranks,
    global_types_of,
)
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of
from shardir.dialects.traits import Communicates
from shardir.support.errors import ShardirError


class ExchangeOp(CallSyntax, DeclaredOp):
    """An op whose results need data from other ranks.

    All ranks that hold the results run it, even those whose shards are empty. With `async = true`
    it only starts, and its results go to one `dist.wait`.
    """

    layouts_attr = opt_attr_def(LAYOUTS.constraint, attr_name="layouts")
    async_attr = opt_attr_def(flag("async"), attr_name="async")

    traits = traits_def(Communicates())

    REACHES_ALL: ClassVar[bool] = True
    """Whether a rank sends to every rank of its group, and not just to a neighbour."""
    MAY_BE_ASYNC: ClassVar[bool] = True

    @property
    def axes(self) -> Axes:
        """The axes along which data moves. With none, the op is local."""
        raise NotImplementedError

    @property
    def sent_bytes(self) -> int:
        """What a busy rank sends. Where that depends on the data, it is an estimate."""
        raise NotImplementedError

    def operand_layouts(self) -> tuple[Layout, ...]:
        """Returns the layouts that the operands must have, given those of the results."""
        raise NotImplementedError

    @property
    def global_types(self) -> Sequence[Attribute]:
        """The types of the operands and then of the results, as they were before `localize`."""
        return global_types_of(self)

    @property
    def global_layouts(self) -> list[Layout]:
        return [layout_of(type_) for type_ in self.global_types]

    @property
    def is_async(self) -> bool:
        return self.arg("async") is True

    def make_async(self) -> None:
        self.attributes["async"] = to_attr(True)

    def check(self) -> None:
        check_between_ranks(self.axes)
        if self.is_async:
            if not self.MAY_BE_ASYNC:
                raise ShardirError("this op cannot be async")
            check_awaited(self)
