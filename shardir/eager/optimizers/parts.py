"""Parameters as an optimizer sees them: the master weight if there is one, and only this rank's part under ZeRO."""

from collections.abc import Iterable
from typing import NamedTuple

from shardir.eager.live.bulk import reshard_all
from shardir.eager.live.storage import Storage
from shardir.eager.state.bindings import Bindings
from shardir.runtime.shards import Shards


class _Narrowed(NamedTuple):
    storage: Storage
    copies: tuple[Shards, ...]
    version: int


class Parts:
    """Whatever the optimizer makes like a parameter is then split like the part, which is what shards its state."""

    def __init__(self, bindings: Bindings, names: Iterable[str]) -> None:
        self.shards: dict[str, Shards] = {}
        self._narrowed: list[_Narrowed] = []
        for name in names:
            storage = bindings.storage(name)
            assert storage, "the state has just been synced"
            best, layout = storage.best, bindings.state.update_layout(name)
            part = best if best.layout == layout else best.resharded(layout).contiguous()
            self.shards[name] = part
            if part is not best or len(storage.copies) > 1:
                self._narrowed.append(_Narrowed(storage, storage.copies, storage.version))
                storage.copies = (part,)

    def publish(self) -> None:
        """Gathers the parts that were written, in buckets, into the copies that programs read. Collective."""
        sources, targets = list[Shards](), list[Shards]()
        for storage, copies, version in self._narrowed:
            part, storage.copies = storage.best, copies
            for copy in copies if storage.version != version else ():
                if copy is not part:
                    sources.append(part.cast(copy.dtype))
                    targets.append(copy)
        gathered = reshard_all(
            sources, [target.layout for target in targets], "the gather of updated parameters"
        )
        for target, value in zip(targets, gathered, strict=True):
            target.copy_(value)
