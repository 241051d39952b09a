"""What keeps a trace from standing for more than one step, and the line to blame."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from shardir.frontend.guards.traversal import Blind, Path

Position = tuple[str, int]


class Gap(NamedTuple):
    """Something that a trace has done, and that no guard can vouch for."""

    deed: str
    """Completes "the forward pass ...", as in "reads time.time"."""
    position: Position
    advice: str | None = None
    """How to do without it, if only a step of `parallelize` can follow it. Other programs are then refused."""
    is_hidden: bool = False
    """A trace does not get the true value, so no program is right."""

    @property
    def where(self) -> str | None:
        file, line = self.position
        return f"{file}:{line}" if file else None


class Mentions:
    """The line of the user's that first used each name."""

    def __init__(self) -> None:
        self.latest: Position = ("", 0)
        self._first: dict[str, Position] = {}

    def note(self, names: Iterable[str], position: Position) -> None:
        self.latest = position
        for name in names:
            self._first.setdefault(name, position)

    def named_part(self, path: Path) -> tuple[Path, Position]:
        """Returns the longest start of a path whose last name the user's code has, and the line that has it."""
        part: Path | None = path
        while part is not None:
            if type(part.key) is str and part.parent and part.key in self._first:
                return part, self._first[part.key]
            part = part.parent
        return path, next(iter(self._first.values()), self.latest)

    def gap_at(self, blind: Blind, roots: Container[str]) -> Gap:
        part, position = self.named_part(blind.path)
        root = part
        while root.parent:
            root = root.parent
        name = (
            str(part) if root.key in roots else str(part).removeprefix(f"{root}.")
        )  # a module goes without saying
        name = name.replace(".__class__", "").replace(".__base__", "")
        is_itself = str(part) == str(blind.path)
        return Gap(
            f"reads {name} ({blind.what})" if blind.what and is_itself else f"uses {name}", position
        )
