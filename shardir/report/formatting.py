"""Formatting quantities and names for a report."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def format_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def fold(items: Iterable[T], name: Callable[[T], str], rest: Callable[[T], Hashable]) -> list[tuple[str, list[T]]]:
    """Groups the items that differ only in the first index of their names, under a name such as `layers.{0-31}.up`."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault((_INDEX.sub("*", name(item), count=1), rest(item)), []).append(item)
    return [(_folded([name(item) for item in group]), group) for group in groups.values()]


def _folded(names: Sequence[str]) -> str:
    indices = sorted({int(match[0]) for name in names if (match := _INDEX.search(name))})
    if len(indices) < 2:
        return names[0]
    present = set(indices)
    starts, ends = ([i for i in indices if i + side not in present] for side in (-1, 1))
    runs = [f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True)]
    shown = runs if len(runs) <= 4 else [*runs[:2], "...", runs[-1]]
    return _INDEX.sub("{" + ",".join(shown) + "}", names[0], count=1)


def _scaled(value: float, units: Sequence[str]) -> str:
    while value >= 999.5 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.3g} {units[0]}" if 0.01 <= value < 999.5 else f"{value:.0f} {units[0]}"
