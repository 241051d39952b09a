"""The base classes of the collectives, with their operands, their syntax and their checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import opt_attr_def, traits_def, var_operand_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.attributes import to_attr
from shardir.dialects.base import DeclaredOp
from shardir.dialects.constraints import flag
from shardir.dialects.dist.dims import Axes, format_axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.types import TENSOR, Tensor, tensor_of, with_layout
from shardir.dialects.syntax import print_attrs_and_types, read_operand, read_types
from shardir.dialects.traits import AwaitsAsync, Communicates
from shardir.support.errors import ShardirError


class CollectiveOp(DeclaredOp):
    """An op that changes the layouts of tensors, and keeps their global values.

        %a, %b = dist.all_reduce %x, %y over dp : type, type

    The types say all that it does. With several tensors it is a bucket. Once localized, it lacks
    the operands and results that its rank does not hold.
    """

    inputs = var_operand_def(TENSOR)
    outputs = var_result_def(TENSOR)
    layouts_attr = opt_attr_def(LAYOUTS.constraint, attr_name="layouts")

    traits = traits_def(Communicates())

    REQUIREMENT: ClassVar[str]
    """What `allows` asks of the two layouts, in words."""

    @classmethod
    def of(cls, value: SSAValue, target: Layout) -> Self:
        """Makes the op that takes `value` to the layout `target`."""
        return cls.create(operands=[value], result_types=[with_layout(value, target)])

    @staticmethod
    def allows(source: Layout, target: Layout) -> bool:
        """Returns whether this kind of collective can turn `source` into `target`."""
        raise NotImplementedError

    @staticmethod
    def axes_between(source: Layout, target: Layout) -> Axes:
        """Returns the axes along which data moves."""
        return ()

    @property
    def is_localized(self) -> bool:
        return self.layouts_attr is not None

    @property
    def global_types(self) -> Sequence[Attribute]:
        """The types of the operands and then of the results, as they were before `localize`."""
        return global_types_of(self)

    @property
    def changes(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor's type, before and after."""
        tensors = [tensor_of(type_) for type_ in self.global_types]
        count = len(tensors) // 2
        return list(zip(tensors[:count], tensors[count:], strict=False))

    @property
    def layouts(self) -> list[tuple[Layout, Layout]]:
        """Each tensor's layout, before and after."""
        pairs = []
        for before, after in self.changes:
            if before.layout is None or after.layout is None:
                raise ShardirError("the operands and the results need layouts")
            pairs.append((before.layout, after.layout))
        return pairs

    @property
    def axes(self) -> Axes:
        """The axes along which data moves."""
        return self.axes_between(*self.layouts[0])

    def runs_on(self, coords: Coords) -> bool:
        """Returns whether the rank at `coords` takes part."""
        _, target = self.layouts[0]
        return target.holds(coords)

    def check(self) -> None:
        if not self.changes or (not self.is_localized and len(self.operands) != len(self.results)):
            raise ShardirError("expected one result for each operand, and at least one")
        for (before, after), (source, target) in zip(self.changes, self.layouts, strict=True):
            if not before.matches(after) or source.mesh != target.mesh:
                raise ShardirError("the shape, the dtype and the mesh must stay")
            if not self.allows(source, target):
                raise ShardirError(f"cannot turn {source} into {target}: {self.REQUIREMENT}")

    # The syntax is not declared, since `over dp` is stored nowhere: it follows from the types that
    # come after it.
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands: list[SSAValue] = []
        if not parser.parse_optional_keyword("none"):
            operands = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: read_operand(parser)
            )
        start = parser.pos
        written = _read_axes(parser)
        attributes = parser.parse_optional_attr_dict()
        op = cls.create(operands=operands, result_types=read_types(parser), attributes=attributes)
        implied = op._format_axes() if written else ""
        if implied and implied != written:
            parser.raise_error(f"the types imply 'over {implied}'", start)
        return op

    def print(self, printer: Printer) -> None:
        printer.print_string(" " if self.operands else " none")
        printer.print_list(self.operands, printer.print_operand)
        if axes := self._format_axes():
            printer.print_string(f" over {axes}")
        print_attrs_and_types(printer, self)

    def _format_axes(self) -> str:
        """Returns the axes as they follow `over`.

        It returns nothing for a malformed op, which must still parse and print so that the verifier
        can say what is wrong.
        """
        try:
            return format_axes(self.axes)
        except (ShardirError, LookupError):
            return ""


class CommunicationOp(CollectiveOp):
    """A collective that sends data to other ranks.

    With `async = true` it only starts, and its results go to one `dist.wait`.
    """

    async_attr = opt_attr_def(flag("async"), attr_name="async")

    @property
    def is_async(self) -> bool:
        return self.arg("async") is True

    def make_async(self) -> None:
        self.attributes["async"] = to_attr(True)

    def runs_on(self, coords: Coords) -> bool:
        return any(layout.holds(coords) for layout in self.layouts[0])

    @classmethod
    def bucket_key(cls, source: Layout, target: Layout, dtype: str) -> tuple[object, ...]:
        """Returns a key that is equal for the tensors that can travel in one bucket."""
        return cls, dtype, cls.axes_between(source, target), source.reduction, source.at, target.at

    def check(self) -> None:
        super().check()
        keys = {
            self.bucket_key(source, target, before.dtype)
            for (source, target), (before, _) in zip(self.layouts, self.changes, strict=True)
        }
        if len(keys) > 1:
            raise ShardirError(
                "the tensors of a bucket must have one dtype, reduction, slice and set of axes"
            )
        check_between_ranks(self.axes)
        if self.is_async:
            check_awaited(self)


def global_types_of(op: Operation) -> Sequence[Attribute]:
    """Returns the types of an op's operands and then results, as they were before `localize`."""
    kept = op.attributes.get(LAYOUTS.name)
    return kept.data if isinstance(kept, ArrayAttr) else (*op.operand_types, *op.result_types)


def check_between_ranks(axes: Axes) -> None:
    """Refuses communication along the microbatch axis."""
    if any(axis.is_microbatch for axis in axes):
        raise ShardirError("microbatches cannot exchange data, since they run one after another")


def check_awaited(op: Operation) -> None:
    """Refuses an async op whose results are used before they have arrived."""
    users = (use.operation for result in op.results for use in result.uses)
    if not all(user.has_trait(AwaitsAsync) for user in users):
        raise ShardirError(
            "the results of an async op must go through dist.wait before they are used"
        )


def _read_axes(parser: Parser) -> str:
    """Reads `over dp*tp`, if it is there."""
    if not parser.parse_optional_keyword("over"):
        return ""
    names = [parser.parse_identifier()]
    while parser.parse_optional_punctuation("*"):
        names.append(parser.parse_identifier())
    return "*".join(names)
