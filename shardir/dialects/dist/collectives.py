"""The steps that `dist.reshard` lowers to: collectives, messages between mesh slices, and local changes.

A step keeps the value and changes its layout, so its two types say all that it does. It may carry several
tensors at once, as a bucket does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from shardir.dialects.base import Op, read_operand, read_types
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Axis, Coords
from shardir.dialects.dist.types import Tensor, layout_of, tensor_of, with_layout
from shardir.dialects.traits import Communicates
from shardir.errors import ShardirError


class CollectiveOp(Op):
    """An op spelled `%a, %b = dist.all_reduce %x, %y over dp : type, type`. The types imply the axes."""

    traits = traits_def(Communicates())
    requirement: ClassVar[str]

    @classmethod
    def of(cls, value: SSAValue, target: Layout, **args: object) -> Self:
        return cls.build([value], [with_layout(value, target)], **args)

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        raise NotImplementedError

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        """The axes along which data moves."""
        return ()

    @property
    def global_types(self) -> Sequence[Attribute]:
        """Of the operands, then the results. `localize` keeps them in an attribute."""
        kept = self.attributes.get("layouts")
        return kept.data if isinstance(kept, ArrayAttr) else (*self.operand_types, *self.result_types)

    @property
    def changes(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor, before and after."""
        tensors = [tensor_of(type_) for type_ in self.global_types]
        return list(zip(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :], strict=False))

    @property
    def layouts(self) -> list[tuple[Layout, Layout]]:
        if any(old.layout is None or new.layout is None for old, new in self.changes):
            raise ShardirError("the operands and the results need layouts")
        return [(old.layout, new.layout) for old, new in self.changes if old.layout and new.layout]

    @property
    def axes(self) -> Axes:
        return self.axes_between(*self.layouts[0])

    def runs_on(self, coords: Coords) -> bool:
        """Whether that rank takes part. Its local op lacks the operands, or the results, that it does not hold."""
        return self.layouts[0][1].holds(coords)

    def check(self) -> None:
        if not self.changes or ("layouts" not in self.attributes and len(self.operands) != len(self.results)):
            raise ShardirError("expected one result for each operand, and at least one")
        for (old, new), (source, target) in zip(self.changes, self.layouts, strict=True):
            if old[:2] != new[:2] or source.mesh != target.mesh:
                raise ShardirError("the shape, the dtype and the mesh must stay")
            if not self.allows(source, target):
                raise ShardirError(f"cannot turn {source} into {target}: {self.requirement}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands: list[SSAValue] = []
        if not parser.parse_optional_keyword("none"):
            operands = parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: read_operand(parser))
        start, names = parser.pos, []
        while parser.parse_optional_punctuation("*") if names else parser.parse_optional_keyword("over"):
            names.append(parser.parse_identifier())
        attributes = parser.parse_optional_attr_dict()
        op = cls.create(operands=operands, result_types=read_types(parser), attributes=attributes)
        if names and (implied := op._format_axes()) not in ("", "*".join(names)):
            parser.raise_error(f"the types imply 'over {implied}'", start)
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" " if self.operands else " none")
        printer.print_list(self.operands, printer.print_operand)
        printer.print_string(f" over {axes}" if (axes := self._format_axes()) else "")
        self.print_tail(printer)

    def _format_axes(self) -> str:
        try:
            return algebra.format_axes(self.axes)
        except (ShardirError, IndexError):  # a malformed op still prints, and the verifier says what is wrong
            return ""


class SliceOp(CollectiveOp):
    """Local: each rank keeps a part of its shard. Ranks outside the result's slice of the mesh keep nothing."""

    name = "dist.slice"
    requirement = "each rank must already hold its part of the result"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return source.contains(target)


class ToPartialOp(CollectiveOp):
    """Local: adds partial axes. What a rank does not hold, and a sum's copies, become the reduction's identity."""

    name = "dist.to_partial"
    requirement = "only axes that become partial may change"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        added = set(target.partial) - set(source.partial)
        return (
            bool(added)
            and target.with_partial(set(target.partial) - added).contains(source)
            and (_placed(source) - _placed(target)) <= added
        )


class CommunicationOp(CollectiveOp):
    """A step that communicates. With `async = true` it only starts, and its results go to one `dist.wait`."""

    @property
    def is_async(self) -> bool:
        return self.arg("async") is True

    def runs_on(self, coords: Coords) -> bool:
        return any(layout.holds(coords) for layout in self.layouts[0])

    @classmethod
    def bucket_key(cls, source: Layout, target: Layout, dtype: str) -> tuple[object, ...]:
        """Tensors that agree in this can travel together."""
        return cls, dtype, cls.axes_between(source, target), source.reduction, source.at, target.at

    def check(self) -> None:
        super().check()
        if (
            len({self.bucket_key(*pair, old.dtype) for pair, (old, _) in zip(self.layouts, self.changes, strict=True)})
            > 1
        ):
            raise ShardirError("the tensors of a bucket must have one dtype, reduction, slice and set of axes")
        if any(axis.name == MICROBATCH_AXIS for axis in self.axes):
            raise ShardirError("microbatches cannot exchange data, since they run one after another")
        if self.is_async and not all(
            isinstance(use.operation, WaitOp) for result in self.results for use in result.uses
        ):
            raise ShardirError("the results of an async op must go through dist.wait before they are used")


class AllReduceOp(CommunicationOp):
    """Partial axes become replicated."""

    name = "dist.all_reduce"
    requirement = "it removes partial axes, and changes nothing else"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return _reduces(source, target) and source.dims == target.dims

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        return _ordered(source, set(source.partial) - set(target.partial))


class ReduceScatterOp(CommunicationOp):
    """Partial axes come to split the tensor."""

    name = "dist.reduce_scatter"
    requirement = "the axes that stop being partial, and no others, must subdivide the shards"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return (
            _reduces(source, target)
            and all(map(algebra.contains, source.dims, target.dims))
            and _placed(target) - _placed(source) == set(source.partial) - set(target.partial)
        )

    axes_between = staticmethod(AllReduceOp.axes_between)


class AllGatherOp(CommunicationOp):
    """Axes that split the tensor become replicated."""

    name = "dist.all_gather"
    requirement = "each shard of the result must be made of whole shards of the operand"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return source != target and source.at == target.at and target.contains(source)

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        return _ordered(source, _placed(source) - _placed(target))


class BroadcastOp(CommunicationOp):
    """A slice of the mesh gives its shards to the other ranks along the slice's axes."""

    name = "dist.broadcast"
    requirement = "it widens the slice of the mesh, and changes nothing else"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return set(target.at) < set(source.at) and (source.dims, *_pending(source)) == (target.dims, *_pending(target))

    axes_between = staticmethod(AllGatherOp.axes_between)


class AllToAllOp(CommunicationOp):
    """Any split to any split: each rank gets what it lacks, from the nearest rank that has it."""

    name = "dist.all_to_all"
    requirement = "the partial status must stay, and one slice of the mesh must contain the other"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        nested = set(source.at) <= set(target.at) or set(target.at) <= set(source.at)
        return nested and _pending(source) == _pending(target) and not source.contains(target)

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        return crossed_axes(source, target)


class RecvOp(CommunicationOp):
    """`%y = dist.recv %sent : type`: where the ranks of another slice of the mesh take what `dist.send` sent."""

    name = "dist.recv"
    requirement = "the partial status must stay, and the two slices of the mesh must share no rank"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return are_apart(source, target) and _pending(source) == _pending(target)

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        return crossed_axes(source, target)

    def runs_on(self, coords: Coords) -> bool:
        return self.layouts[0][1].holds(coords)

    def check(self) -> None:
        super().check()
        if "layouts" not in self.attributes and not (
            len(self.operands) == 1
            and isinstance(send := self.operands[0].owner, SendOp)
            and send.attributes.get("to") == self.results[0].type
        ):
            raise ShardirError("expected the result of one dist.send whose 'to' is the type received")


class SendOp(CommunicationOp):
    """`%sent = dist.send %x {to = type} : the type of %x`. The result only ties the op to its `dist.recv`.

    A send may block until its `dist.recv` is reached.
    """

    name = "dist.send"
    requirement = RecvOp.requirement
    allows = staticmethod(RecvOp.allows)
    axes_between = staticmethod(RecvOp.axes_between)

    @classmethod
    def of(cls, value: SSAValue, target: Layout, **args: object) -> Self:
        return cls.build([value], [value.type], to=with_layout(value, target), **args)

    @property
    def global_types(self) -> Sequence[Attribute]:
        if "to" not in self.attributes:
            raise ShardirError("expected the type to send as, in the attribute 'to'")
        return (*super().global_types[:1], self.attributes["to"])

    def runs_on(self, coords: Coords) -> bool:
        return self.layouts[0][0].holds(coords)

    def check(self) -> None:
        super().check()
        if "layouts" not in self.attributes:
            self.expect(operands=1, results=1)
            if layout_of(self.results[0]) != layout_of(self.operands[0]):
                raise ShardirError("the result must have the operand's type")
            if [type(use.operation) for use in self.results[0].uses] != [RecvOp]:
                raise ShardirError("the result must go to one dist.recv, and nowhere else")


class WaitOp(CollectiveOp):
    """Gives the results of an async op once they have arrived. They are the same memory as the operands."""

    name = "dist.wait"
    requirement = "the layout must stay"

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        return source == target

    def check(self) -> None:
        super().check()
        start = self.operands[0].owner if self.operands else None
        if not isinstance(start, CommunicationOp) or not start.is_async or tuple(start.results) != tuple(self.operands):
            raise ShardirError("expected all the results of one async op, in order")


def are_apart(source: Layout, target: Layout) -> bool:
    """Whether no rank is in both slices of the mesh."""
    return any(dict(target.at).get(axis, index) != index for axis, index in source.at)


@cache
def crossed_axes(source: Layout, target: Layout) -> Axes:
    """The axes along which some rank must look to find its part of `target` in `source`."""
    settled = {axis for axis, _ in set(source.at) & set(target.at)}
    return _ordered(source, _placed(source) - settled.union(*map(_settled_axes, source.dims, target.dims)))


def _settled_axes(source: Dim, target: Dim) -> set[Axis]:
    """The axes that cut both dims at the same places."""
    every = frozenset(algebra.axes_of(source) + algebra.axes_of(target))
    shared = [axis for axis in algebra.axes_of(source) if axis in algebra.axes_of(target)]
    settled: set[Axis] = set(shared) if source == target else set()
    for kept in (*([axis] for axis in shared), *(shared[: i + 1] for i in range(1, len(shared)))):
        outer = algebra.without(source, every.difference(kept))
        if algebra.contains(outer, source) and algebra.contains(outer, target):
            settled.update(kept)
    return settled


def _placed(layout: Layout) -> set[Axis]:
    """The axes on which it depends what a rank holds."""
    return {*layout.split_axes, *(axis for axis, _ in layout.at)}


def _pending(layout: Layout) -> tuple[Axes, str]:
    return layout.partial, layout.reduction


def _reduces(source: Layout, target: Layout) -> bool:
    kept = not target.partial or source.reduction == target.reduction
    return kept and set(target.partial) < set(source.partial) and source.at == target.at


def _ordered(layout: Layout, axes: Iterable[Axis]) -> Axes:
    return tuple(sorted(axes, key=layout.mesh.axes.index))
