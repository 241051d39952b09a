"""The value of `passes=`: a user's passes, by the point of the pipeline at which they run."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.passes import ModulePass

from shardir.options.kinds import Kind
from shardir.support.errors import ShardirError, did_you_mean

POINTS = ("imported", "sharded", "lowered")
"""The points at which passes can be added, in the order in which a compile reaches them."""

PassItem = ModulePass | type[ModulePass] | str
"""A pass, its class, or the text of a pipeline."""


class PassesByPoint(Kind):
    """Passes for the first point, or a dict from points to passes.

    Text may name its point itself, as in `lowered:cse`, which is how a pipeline's option does.
    """

    accepts = str | Sequence[PassItem] | Mapping[str, str | Sequence[PassItem]]
    in_pipeline = tuple[str, ...]

    def checked(self, name: str, value: Any) -> dict[str, tuple[PassItem, ...]]:
        if isinstance(value, Mapping):
            pairs = [(check_point(point), item) for point in value for item in _items(value[point])]
        else:
            pairs = [_with_point(item) for item in _items(value)]
        by_point = {point: tuple(item for at, item in pairs if at == point) for point in POINTS}
        return {point: items for point, items in by_point.items() if items}


def check_point(point: object) -> str:
    """Returns `point`, or raises if the pipeline has none of that name."""
    if not isinstance(point, str) or point not in POINTS:
        close = did_you_mean(str(point), POINTS)
        raise ShardirError(
            f"unknown point {point!r:.100}; the points are {', '.join(POINTS)}{close}"
        )
    return point


def check_item(item: Any) -> PassItem:
    """Returns `item`, or raises if it stands for no pass."""
    is_class = isinstance(item, type) and issubclass(item, ModulePass)
    if not is_class and not isinstance(item, ModulePass | str):
        raise ShardirError(
            f"{item!r:.100} is not a pass; subclass xdsl.passes.ModulePass, or name a built-in one"
        )
    return item


def _items(value: object) -> list[PassItem]:
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    return [check_item(item) for item in items if item != ""]


def _with_point(item: PassItem) -> tuple[str, PassItem]:
    if isinstance(item, str):
        point, colon, text = item.partition(":")
        if colon and point.strip().isidentifier():
            return check_point(point.strip()), text
    return POINTS[0], item
