"""The passes that a user has added to a program's compile, and that have not run yet.

The module carries them, so they reach every copy that the planner costs, and a program that is saved
halfway still names them. Each leaves the list once it has run.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.passes import ModulePass
from xdsl.printer import Printer

from shardir.options.added_passes import POINTS, check_point
from shardir.support.errors import ShardirError

_NAME = "shardir.passes"


@dataclass(frozen=True)
class PendingPass:
    """A pass that waits for a point of the pipeline."""

    point: str
    text: str
    """Its name and its options, as in a pipeline."""
    found: ModulePass | None = field(default=None, compare=False)
    """The pass itself. It is None after parsing, until the text has been looked up."""


@irdl_attr_definition
class PassesAttr(Data[tuple[PendingPass, ...]]):
    """Pending passes as an attribute: `#dist.passes<sharded "cse", lowered "mine{bits=8}">`."""

    name = "dist.passes"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[PendingPass, ...]:
        def read() -> PendingPass:
            return PendingPass(check_point(parser.parse_identifier()), parser.parse_str_literal())

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, read))

    def print_parameter(self, printer: Printer) -> None:
        def write(pending: PendingPass) -> None:
            printer.print_string(f"{pending.point} ")
            printer.print_string_literal(pending.text)

        with printer.in_angle_brackets():
            printer.print_list(self.data, write)


def pending_passes(module: ModuleOp) -> tuple[PendingPass, ...]:
    """Returns the added passes that have yet to run, in the order in which they will."""
    attr = module.attributes.get(_NAME)
    if attr is None:
        return ()
    if not isinstance(attr, PassesAttr):
        raise ShardirError(f'{_NAME} must be written as in #dist.passes<lowered "cse">')
    return tuple(sorted(attr.data, key=lambda pending: POINTS.index(pending.point)))


def set_pending_passes(module: ModuleOp, passes: Iterable[PendingPass]) -> None:
    """Stores `passes` in place of those that the module has."""
    if listed := tuple(passes):
        module.attributes[_NAME] = PassesAttr(listed)
    else:
        module.attributes.pop(_NAME, None)


def require_none_pending(module: ModuleOp, before: str | None = None) -> None:
    """Raises if a pass waits for a point `before` the given one, or by default for any point."""
    passed = POINTS if before is None else POINTS[: POINTS.index(before)]
    for pending in pending_passes(module):
        if pending.point in passed:
            raise ShardirError(
                f"the pass {pending.text} was added at {pending.point!r} and has not run, but the "
                "program is past that point; add it to a program that is not compiled yet, and "
                "compile that with auto-parallel"
            )
