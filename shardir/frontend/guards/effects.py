"""What a forward pass writes to Python objects, kept so that each step can write the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardir.dialects.sizes import Number, Symbol, Symbolic, Values, symbols_in
from shardir.frontend.guards.holders import Contents, Holder
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.guards.template import UNPICKLABLE, Templates
from shardir.frontend.guards.traversal import Held, Path
from shardir.interop.private import modules
from shardir.support.errors import ShardirError


class Effects:
    def __init__(
        self,
        changes: Sequence[tuple[Held, Contents]],
        before: Snapshot,
        original_of: Callable[[Any], Any],
    ) -> None:
        """`original_of` gives the object that a proxy stands for, None for a tensor that the trace made, and any
        other object as it is.
        """
        self._templates = Templates()
        self.computed = self._templates.computed
        """The traced tensors that were stored. The program must return them."""
        writes = [
            (held, key, value) for held, contents in changes for key, value in contents.items()
        ]
        writes = [(held, key, value) for held, key, value in writes if key not in modules.CACHES]
        self.places = [
            str(Path(held.path, key if _is_name(key) else None)) for held, key, _ in writes
        ]
        # The program returns the tensors in the order of these dumps, which must not depend on that of the writes.
        dumps: dict[int, bytes] = {}
        for index in sorted(range(len(writes)), key=self.places.__getitem__):
            dumps[index] = self._dump(writes[index][1:], self.places[index], before, original_of)
        self._writes = [
            (_position(held.holder, key, before), dumps[i])
            for i, (held, key, _) in enumerate(writes)
        ]

    def __bool__(self) -> bool:
        return bool(self._writes)

    @property
    def symbols(self) -> list[Symbol | Number]:
        """Those that the new values depend on."""
        return symbols_in([item for item in self._templates.shared if isinstance(item, Symbolic)])

    def apply(
        self, now: Snapshot, computed: Sequence[torch.Tensor], symbols: Values | None = None
    ) -> None:
        """`now` has the key of the snapshot from before the trace."""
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
                f"the forward pass stores an object in {place} that a compiled step cannot make again "
                f"({error}); make it before the step"
            ) from None


def _position(holder: Holder, key: object, snapshot: Snapshot) -> int:
    """Where a snapshot has the holder of the same object. A namespace may have several, for different names."""
    for position, other in enumerate(held.holder for held in snapshot.walk.held):
        if (
            other.target is holder.target
            and type(other) is type(holder)
            and key in getattr(other, "names", (key,))
        ):
            return position
    raise AssertionError("a snapshot reaches all that the watch with its scope did")


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key != "cell_contents"
