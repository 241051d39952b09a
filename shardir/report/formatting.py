"""Formats quantities, names and source positions for a report."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from os.path import basename
from typing import NamedTuple, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.dialects.blocks.repetition import twins_of
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.dist.origin import origin_of, position_of

T = TypeVar("T")
AnyOp = TypeVar("AnyOp", bound=Operation)

_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
"""A part of a dotted name that is a number, as in `layers.3.mlp`."""


class Table(NamedTuple):
    """Rows of finished cells. Renderers leave out a column that is empty throughout."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: frozenset[str] = frozenset()
    """The columns that are aligned to the right."""


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_source(op: Operation) -> str:
    """Returns the model's line that an op comes from, or for hand-written IR, the op's own."""
    origin = origin_of(op)
    if origin.file:
        return f"{basename(origin.file)}:{origin.line}"
    return "" if origin.module else basename(position_of(op) or "")


def fold(
    items: Iterable[T], name: Callable[[T], str], rest: Callable[[T], Hashable]
) -> list[tuple[str, list[T]]]:
    """Groups the items that differ only in the first index of their names.

    Each group comes with a name such as `layers.{0-31}.up`. `rest` gives all else that must be
    equal.
    """
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault((_INDEX.sub("*", name(item), count=1), rest(item)), []).append(item)
    return [(_folded([name(item) for item in group]), group) for group in groups.values()]


def fold_ops(
    module: ModuleOp, ops: Iterable[AnyOp], rest: Callable[[AnyOp], Hashable]
) -> list[tuple[str, list[AnyOp]]]:
    """Folds ops by their modules. An op is listed once for each layer that it stands for."""
    stacks = stacks_of(module)
    placed = [(name, op) for op in ops for name in twins_of(stacks, origin_of(op).module)]
    groups = fold(placed, lambda pair: pair[0], lambda pair: rest(pair[1]))
    return [(name, [op for _, op in pairs]) for name, pairs in groups]


def _folded(names: Sequence[str]) -> str:
    """Returns one name for all, with their indices as ranges: `layers.{0-2,5}.up`."""
    matches = filter(None, map(_INDEX.search, names))
    indices = {int(match[0]) for match in matches}
    if len(indices) < 2:
        return names[0]
    starts = sorted(index for index in indices if index - 1 not in indices)
    ends = sorted(index for index in indices if index + 1 not in indices)
    runs = [
        f"{start}-{end}" if end > start else str(start)
        for start, end in zip(starts, ends, strict=True)
    ]
    shown = runs if len(runs) <= 4 else [*runs[:2], "...", runs[-1]]
    return _INDEX.sub("{" + ",".join(shown) + "}", names[0], count=1)


def _scaled(value: float, units: Sequence[str]) -> str:
    """Formats a value to three digits, in the first of `units` that keeps it below 1000."""
    while value >= 999.5 and len(units) > 1:
        value = value / 1000
        units = units[1:]
    return f"{value:.3g} {units[0]}" if 0.01 <= value < 999.5 else f"{value:.0f} {units[0]}"
