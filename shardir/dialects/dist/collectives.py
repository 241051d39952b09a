"""The collectives that `dist.reshard` lowers to.

Messages between two slices of the mesh count among them, and so do changes of layout that need no
other rank. `transitions.py` says which changes each can make.
"""

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import attr_def, traits_def

from shardir.dialects.base import BaseOp, declared_op
from shardir.dialects.dist import transitions
from shardir.dialects.dist.collective_base import CollectiveOp, CommunicationOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.transitions import are_apart as are_apart
from shardir.dialects.dist.transitions import crossed_axes as crossed_axes
from shardir.dialects.dist.types import TENSOR, layout_of, with_layout
from shardir.dialects.traits import AwaitsAsync
from shardir.support.errors import ShardirError


@declared_op
class SliceOp(CollectiveOp):
    """Keeps a part of each rank's shard, with no communication.

    Ranks outside the result's slice of the mesh keep nothing.
    """

    name = "dist.slice"
    allows = staticmethod(transitions.is_slice)
    REQUIREMENT: ClassVar[str] = "each rank must already hold its part of the result"


@declared_op
class ToPartialOp(CollectiveOp):
    """Makes a tensor partial along more axes, with no communication.

    The elements that a rank did not hold become the reduction's identity, such as zero for a sum.
    So do all but one of the copies of a sum.
    """

    name = "dist.to_partial"
    allows = staticmethod(transitions.is_to_partial)
    REQUIREMENT: ClassVar[str] = "only axes that become partial may change"


@declared_op
class AllReduceOp(CommunicationOp):
    """Reduces the terms along some partial axes, and gives every rank along them the result."""

    name = "dist.all_reduce"
    allows = staticmethod(transitions.is_all_reduce)
    axes_between = staticmethod(transitions.reduced_axes)
    REQUIREMENT: ClassVar[str] = "it removes partial axes, and changes nothing else"


@declared_op
class ReduceScatterOp(CommunicationOp):
    """Reduces the terms along some partial axes, and splits the result over those axes."""

    name = "dist.reduce_scatter"
    allows = staticmethod(transitions.is_reduce_scatter)
    axes_between = staticmethod(transitions.reduced_axes)
    REQUIREMENT: ClassVar[str] = (
        "the axes that stop being partial, and no others, must subdivide the shards"
    )


@declared_op
class AllGatherOp(CommunicationOp):
    """Joins the shards along some axes, and gives every rank along them the result."""

    name = "dist.all_gather"
    allows = staticmethod(transitions.is_all_gather)
    axes_between = staticmethod(transitions.gathered_axes)
    REQUIREMENT: ClassVar[str] = (
        "each shard of the result must be made of whole shards of the operand"
    )


@declared_op
class BroadcastOp(CommunicationOp):
    """Copies the shards of a slice of the mesh to the other ranks along the slice's axes."""

    name = "dist.broadcast"
    allows = staticmethod(transitions.is_broadcast)
    axes_between = staticmethod(transitions.gathered_axes)
    REQUIREMENT: ClassVar[str] = "it widens the slice of the mesh, and changes nothing else"


@declared_op
class AllToAllOp(CommunicationOp):
    """Turns any split into any other. Each rank gets what it lacks from the nearest that has it."""

    name = "dist.all_to_all"
    allows = staticmethod(transitions.is_all_to_all)
    axes_between = staticmethod(transitions.crossed_axes)
    REQUIREMENT: ClassVar[str] = (
        "the partial status must stay, and one slice of the mesh must contain the other"
    )


class MessageOp(CommunicationOp):
    """One end of a transfer between two slices of the mesh, such as pipeline stages."""

    allows = staticmethod(transitions.is_message)
    axes_between = staticmethod(transitions.crossed_axes)
    REQUIREMENT: ClassVar[str] = (
        "the partial status must stay, and the two slices of the mesh must share no rank"
    )


@declared_op
class SendOp(MessageOp):
    """Sends a tensor to another slice of the mesh, where `to` is its type.

        %sent = dist.send %x {to = type} : the type of %x

    The result only ties the op to its `dist.recv`. A send may block until that is reached.
    """

    name = "dist.send"

    to = attr_def(TENSOR)

    @classmethod
    def of(cls, value: SSAValue, target: Layout) -> Self:
        return cls.create(
            operands=[value],
            result_types=[value.type],
            attributes={"to": with_layout(value, target)},
        )

    @property
    def global_types(self) -> Sequence[Attribute]:
        return (*super().global_types[:1], self.to)

    def runs_on(self, coords: Coords) -> bool:
        source, _ = self.layouts[0]
        return source.holds(coords)

    def check(self) -> None:
        super().check()
        if self.is_localized:
            return
        if len(self.operands) != 1:
            raise ShardirError("expected one operand and one result")
        if layout_of(self.results[0]) != layout_of(self.operands[0]):
            raise ShardirError("the result must have the operand's type")
        if not isinstance(self.results[0].get_user_of_unique_use(), RecvOp):
            raise ShardirError("the result must go to one dist.recv, and nowhere else")


@declared_op
class RecvOp(MessageOp):
    """Receives what a `dist.send` sent, on the ranks of another slice of the mesh.

    %y = dist.recv %sent : type
    """

    name = "dist.recv"

    def runs_on(self, coords: Coords) -> bool:
        _, target = self.layouts[0]
        return target.holds(coords)

    def check(self) -> None:
        super().check()
        if self.is_localized:
            return
        send = self.operands[0].owner
        if (
            len(self.operands) != 1
            or not isinstance(send, SendOp)
            or send.to != self.results[0].type
        ):
            raise ShardirError(
                "expected the result of one dist.send whose 'to' is the type received"
            )


@declared_op
class WaitOp(CollectiveOp):
    """Gives the results of an async op once they have arrived.

    They are the same memory as the operands.
    """

    name = "dist.wait"
    traits = traits_def(AwaitsAsync())
    REQUIREMENT: ClassVar[str] = "the layout must stay"

    @classmethod
    def on(cls, start: CommunicationOp | ExchangeOp) -> Self:
        return cls.create(operands=start.results, result_types=start.result_types)

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return source == target

    def check(self) -> None:
        super().check()
        start = self.operands[0].owner if self.operands else None
        awaited = ()
        if isinstance(start, BaseOp) and start.arg("async") is True:
            awaited = tuple(start.results)
        if not awaited or awaited != tuple(self.operands):
            raise ShardirError("expected all the results of one async op, in order")
