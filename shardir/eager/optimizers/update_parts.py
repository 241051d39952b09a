"""Parameters as an optimizer sees them during its step.

That is the master weight if there is one, and under ZeRO only this rank's part.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from shardir.eager.live.bulk import copy_all
from shardir.eager.live.storage import Storage
from shardir.eager.state.bindings import Bindings
from shardir.runtime.shards import Shards, narrow_all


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

    def __init__(self, bindings: Bindings, names: Iterable[str], resting: Container[str]) -> None:
        """The parts of the parameters in `resting` lie on the host, wherever those do."""
        self._narrowed: list[_Narrowed] = []
        storages = {name: bindings.storage(name) for name in names}
        layouts = {name: bindings.state.update_layout(name) for name in storages}
        bests = {name: storage.best for name, storage in storages.items() if storage}
        assert len(bests) == len(storages), "the state has just been synced"
        cut = [name for name, best in bests.items() if best.layout != layouts[name]]
        on_host = dict.fromkeys(name for name in cut if bindings.state.entries[name].on_host)
        on_host |= {name: None for name in bests if name in resting and not bests[name].is_on_host}
        cut = [name for name in cut if name not in on_host]
        parts = narrow_all([bests[name] for name in cut], [layouts[name] for name in cut])
        self.shards = bests | dict(zip(cut, parts, strict=True))
        for name in on_host:  # one at a time, as the device may have no room for them all
            self.shards[name] = bests[name].resharded(layouts[name]).contiguous().offloaded()
        for name, storage in storages.items():
            if storage and (self.shards[name] is not bests[name] or len(storage.copies) > 1):
                self._narrowed.append(_Narrowed(storage, storage.copies, storage.version))
                storage.copies = (self.shards[name],)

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
        # Each cast is made when its turn comes, as the device may have no room for them all.
        sources = (part.cast(target.dtype) for part, target in zip(parts, targets, strict=True))
        copy_all(targets, sources, "the gather of updated parameters")
