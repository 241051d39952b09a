"""A cache for the programs of single ops, whose size follows from what a model needs."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from shardir.support.caches import note_new_shape

T = TypeVar("T")

MIN_KEPT = 256
MAX_KEPT = 4096
KEPT_CALLS = 4
"""There is room for the ops of this many calls of the model, and of the loop between them."""


class Recent(Generic[T]):
    """A cache that forgets the least recently used item first.

    A metric at ever new shapes needs few programs at a time, and must not fill the memory. A model
    that runs op by op needs thousands in each call. So the room follows from how many were used
    between two calls of the model.
    """

    def __init__(self) -> None:
        self._items: OrderedDict[object, tuple[T, int]] = OrderedDict()
        """Each with the number of the call in which it was last used."""
        self._room = MIN_KEPT
        self._call = 0
        self._used_in_call = 0

    def get(self, key: object, build: Callable[[], T]) -> T:
        """Returns the item for `key`, which `build` makes if it is not kept."""
        found = self._items.pop(key, None)
        if found is None:
            found = (build(), -1)
            note_new_shape()
        item, last_call = found
        self._items[key] = (item, self._call)
        if last_call != self._call:
            self._used_in_call += 1
        self._room = min(MAX_KEPT, max(self._room, KEPT_CALLS * self._used_in_call))
        if len(self._items) > self._room:
            self._items.popitem(last=False)
        return item

    def start_call(self) -> None:
        """Marks the start of a call of the model."""
        self._call += 1
        self._used_in_call = 0
