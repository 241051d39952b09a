"""Parameters as an optimizer sees them during its step.

That is the master weight if there is one, and under ZeRO only this rank's part.
"""

from collections.abc import Iterable
from typing import NamedTuple

from shardir.eager.live.bulk import reshard_all
from shardir.eager.live.storage import Storage
from shardir.eager.state.bindings import Bindings
from shardir.runtime.shards import Shards


class _Narrowed(NamedTuple):
    """A storage that has been narrowed to a part, with its copies and version from before."""

    storage: Storage
    copies: tuple[Shards, ...]
    version: int


class UpdateParts:
    """Narrows each named parameter to the part that this rank updates, until `publish`.

    Whatever the optimizer makes like a parameter is then split like the part, and that shards its
    state.
    """

    def __init__(self, bindings: Bindings, names: Iterable[str]) -> None:
        self.shards: dict[str, Shards] = {}
        self._narrowed: list[_Narrowed] = []
        for name in names:
            storage = bindings.storage(name)
            assert storage, "the state has just been synced"
            best = storage.best
            layout = bindings.state.update_layout(name)
            part = best if best.layout == layout else best.resharded(layout).contiguous()
            if part is not best and bindings.state.entries[name].on_host:
                part = part.offloaded()
            self.shards[name] = part
            if part is not best or len(storage.copies) > 1:
                self._narrowed.append(_Narrowed(storage, storage.copies, storage.version))
                storage.copies = (part,)

    def publish(self) -> None:
        """Gathers the written parts, in buckets, into the copies that programs read. Collective."""
        parts: list[Shards] = []
        targets: list[Shards] = []
        for storage, copies, version in self._narrowed:
            part = storage.best
            storage.copies = copies
            if storage.version == version:
                continue
            for copy in copies:
                if copy is not part:
                    parts.append(part)
                    targets.append(copy)
        layouts = [target.layout for target in targets]
        # Each cast is made when its turn comes, as the device may have no room for them all.
        sources = (part.cast(target.dtype) for part, target in zip(parts, targets, strict=True))
        gathered = reshard_all(sources, layouts, "the gather of updated parameters")
        for target, value in zip(targets, gathered, strict=True):
            target.copy_(value)
