"""Finding what installed packages offer to shardir, through their entry points."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from shardir.support.errors import ShardirError

PASSES = "shardir.passes"
"""The group whose entries are pass classes, each under the pass's name."""
RULES = "shardir.rules"
"""The group whose entries are modules that call `shardir.sharding_rule` when they are imported."""


@cache
def installed(group: str) -> Mapping[str, EntryPoint]:
    """Returns a group's entries by name, and loads none. They are sorted, so that ranks agree."""
    return {entry.name: entry for entry in sorted(entry_points(group=group), key=str)}


def load(entry: EntryPoint) -> Any:
    """Imports what an entry names, or raises an error that names the entry."""
    try:
        return entry.load()
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise ShardirError(f"cannot load {describe(entry)}: {reason}") from error


def describe(entry: EntryPoint) -> str:
    package = f" of the package {entry.dist.name}" if entry.dist else ""
    return f"the {entry.group} entry point '{entry.name} = {entry.value}'{package}"
