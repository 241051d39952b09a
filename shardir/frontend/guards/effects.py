"""What a forward pass writes to Python objects, kept so that each step can write the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardir.dialects.sizes import Number, Symbol, Symbolic, Values, symbols_in
from shardir.frontend.guards.holders import Contents, Holder
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.guards.template import UNPICKLABLE, Templates
from shardir.frontend.guards.traversal import Visited
from shardir.interop.private import modules
from shardir.support.errors import ShardirError


class Effects:
    """The writes of one trace to Python state, such as `self.last_loss = loss`.

    Each new value is kept as a template, and its place as a position in a snapshot.
    """

    def __init__(
        self,
        changes: Sequence[tuple[Visited, Contents]],
        before: Snapshot,
        original_of: Callable[[Any], Any],
    ) -> None:
        """Keeps `changes`, which were undone before the snapshot `before` was taken.

        `original_of` is as for `Templates.dump`.
        """
        self._templates = Templates()
        self.computed = self._templates.computed
        """The traced tensors that were stored. The program must return them."""
        writes = [
            (held, key, value)
            for held, contents in changes
            for key, value in contents.items()
            if key not in modules.CACHES
        ]
        self.places = [held.place_of(key) for held, key, _ in writes]
        """The path of each write, for messages."""
        # The program returns the tensors in the order of these dumps. Ranks may write in different
        # orders, so the dumps go by place.
        dumps: dict[int, bytes] = {}
        for index in sorted(range(len(writes)), key=self.places.__getitem__):
            _, key, value = writes[index]
            dumps[index] = self._dump((key, value), self.places[index], before, original_of)
        self._writes = [
            (_position(held.holder, key, before), dumps[index])
            for index, (held, key, _) in enumerate(writes)
        ]

    def __bool__(self) -> bool:
        return bool(self._writes)

    @property
    def symbols(self) -> list[Symbol | Number]:
        """The symbols that the new values depend on."""
        return symbols_in([item for item in self._templates.shared if isinstance(item, Symbolic)])

    def apply(
        self, now: Snapshot, computed: Sequence[torch.Tensor], symbols: Values | None = None
    ) -> None:
        """Repeats the writes on the objects of `now`, with the tensors that a run has `computed`.

        `now` must have the key of the snapshot from before the trace.
        """
        changes: dict[int, Contents] = {}
        for position, data in self._writes:
            key, value = self._templates.load(data, computed, now.walk.objects, symbols or {})
            changes.setdefault(position, {})[key] = value
        for position, contents in changes.items():
            now.walk.held[position].holder.change(contents)

    def _dump(
        self, item: object, place: str, before: Snapshot, original_of: Callable[[Any], Any]
    ) -> bytes:
        try:
            return self._templates.dump(item, before.walk.index, original_of)
        except UNPICKLABLE as error:
            raise ShardirError(
                f"the forward pass stores an object in {place} that a compiled step cannot make "
                f"again ({error}); make it before the step"
            ) from None


def _position(holder: Holder, key: object, snapshot: Snapshot) -> int:
    """Returns the index in `snapshot.walk.held` of the holder that has `key` of the same object."""
    for position, held in enumerate(snapshot.walk.held):
        other = held.holder
        is_same = other.target is holder.target and type(other) is type(holder)
        # A namespace may have several holders, for different names.
        if is_same and key in getattr(other, "names", (key,)):
            return position
    raise AssertionError("a snapshot reaches all that the watch with its scope did")
