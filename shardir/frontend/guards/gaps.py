"""What keeps a trace from standing for more than one step, and the line to blame."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from shardir.frontend.guards.traversal import Blind, Path

Position = tuple[str, int]
"""A file and a line in it."""


class Gap(NamedTuple):
    """Something that a trace has done, and that no guard can vouch for."""

    deed: str
    """Completes "the forward pass ...", as in "reads time.time"."""
    position: Position
    advice: str | None = None
    """How to do without it. If set, only `parallelize` can follow the gap, and others refuse."""
    is_hidden: bool = False
    """Whether a trace does not even get the true value, so that no program is right."""

    @property
    def where(self) -> str | None:
        file, line = self.position
        return f"{file}:{line}" if file else None


class Mentions:
    """Remembers which of the user's lines first used each name, so that a gap can blame a line."""

    def __init__(self) -> None:
        self.latest: Position = ("", 0)
        self._first: dict[str, Position] = {}

    def note(self, names: Iterable[str], position: Position) -> None:
        self.latest = position
        for name in names:
            self._first.setdefault(name, position)

    def named_part(self, path: Path) -> tuple[Path, Position]:
        """Returns the longest start of a path that ends in a name of the user's, and its line."""
        part: Path | None = path
        while part is not None:
            if type(part.key) is str and part.parent and part.key in self._first:
                return part, self._first[part.key]
            part = part.parent
        return path, next(iter(self._first.values()), self.latest)

    def gap_at(self, blind: Blind, roots: Container[str]) -> Gap:
        """Returns the gap for an object that cannot be compared, named as the user's code does."""
        part, position = self.named_part(blind.path)
        root = part
        while root.parent:
            root = root.parent
        name = str(part)
        if root.key not in roots:  # the name of a global's module goes without saying
            name = name.removeprefix(f"{root}.")
        name = name.replace(".__class__", "").replace(".__base__", "")
        is_itself = str(part) == str(blind.path)
        deed = f"reads {name} ({blind.what})" if blind.what and is_itself else f"uses {name}"
        return Gap(deed, position)
