"""Saving: each process writes its own blocks to a new file, and one rename commits them all.

Until `.metadata` is replaced, the folder holds the earlier checkpoint whole; afterwards, the new
one. Rank 0 holds the folder's lock from before the first file is written until the earlier
checkpoint is removed.

The file that will be renamed is made first, and empty. It is the save's claim: whoever removes it
stops the save from ever being committed, and may then remove its other files. So two savers are
safe even without the lock.
"""

import io
import os
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardir.checkpoint import files, manifest, metadata
from shardir.checkpoint.lock import locked, overtaken
from shardir.checkpoint.metadata import ByteRange, Item
from shardir.checkpoint.writing import PendingChunk, Writers, Written
from shardir.comm.agreement import Exchange, gather, together
from shardir.comm.world import World
from shardir.runtime.sharded_state import ShardedState, Variable, listed
from shardir.support.errors import ShardirError

_OURS = re.compile(rf"({manifest.ID})\.(json|exported|tmp|[0-9]+\.distcp)")
"""The files of any save: its manifest, export marker, claim and data. Group 1 is the save's id."""


class Save:
    """One save. Making it is collective, and so is `run`.

    With `snapshot`, making it copies the state, so that `run` may go on in another thread while
    training does.
    """

    def __init__(
        self,
        state: ShardedState,
        world: World,
        exchange: Exchange,
        path: Path,
        record: Mapping[str, Any],
        snapshot: bool,
    ) -> None:
        self.path = path
        self.exchange = exchange
        self.process = min(state.shards)
        self.values = [*state.weights, *state.slots]
        self._world = world
        with ExitStack() as lock:
            self.id = gather(exchange, lambda: self._begin(state, record, snapshot, lock))[0]
            # Every rank has begun well, so the lock and the claim are now kept until `run` ends.
            self._lock = lock.pop_all()

    def run(self) -> None:
        """Writes every process's file, and only then commits them on rank 0."""
        with self._lock:
            written = self._write_everywhere()
            together(self.exchange, lambda: self._commit(written) if self.process == 0 else None)

    def _write_everywhere(self) -> list[Written]:
        """Writes this process's chunks, and returns those of all processes."""
        try:
            write = partial(self._writers.write, self.path, self.id)
            return [chunk for chunks in gather(self.exchange, write) for chunk in chunks]
        except ShardirError:
            if self.process == 0:  # no other rank can know that the save will not be committed
                self._sweep(own=True)
            raise

    def _begin(
        self, state: ShardedState, record: Mapping[str, Any], snapshot: bool, lock: ExitStack
    ) -> str:
        """Takes the snapshot, and on rank 0 the lock and the claim. Returns an id for the save.

        Only rank 0's id is used.
        """
        save_id = manifest.PREFIX + secrets.token_hex(8)
        self._writers = Writers(state, self._world, snapshot)
        if self.process == 0:
            slots = {value.name: value.best.of for value in state.slots}
            plain = _plain_copy({**record, "slots": slots})
            self._writers.own.append(PendingChunk(manifest.RECORD, (), plain))
            lock.enter_context(locked(self.path))
            _refuse_foreign_metadata(self.path)
            lock.callback(files.remove, self._claim(save_id))
            files.append(self._claim(save_id), b"")
        files.make_folder(self.path)
        return save_id

    def _claim(self, save_id: str) -> Path:
        return self.path / f"{save_id}.tmp"

    def _commit(self, written: Sequence[Written]) -> None:
        """Makes this save the folder's checkpoint, or else removes its files.

        All that `.metadata` refers to is on the disk before the rename, and the earlier checkpoint
        is removed only after it.
        """
        items = _items(self.values, written)
        encoded = metadata.encode(items, self.id)
        contents = _manifest(encoded, written)
        claim = self._claim(self.id)
        try:
            with overtaken(claim):
                _require_complete(self.path, items, contents)
                with files.created(self.path / manifest.name_of(self.id)) as file:
                    file.write(contents.encode())
                # This must not create the claim anew, if another saver has taken it away.
                files.write_existing(claim, encoded)
                files.publish(claim, self.path / metadata.NAME)
        except ShardirError:
            self._sweep(own=True)
            raise
        self._sweep(own=False)

    def _sweep(self, own: bool) -> None:
        """Removes this save's files if `own`, and otherwise those of all other saves.

        The others are the earlier checkpoint, and what crashes have left. The claims go first:
        another saver may commit at any moment until its claim is gone, so only after that is it
        known which save stays.
        """
        matches = (_OURS.fullmatch(path.name) for path in self.path.glob(f"{manifest.PREFIX}*"))
        all_ids = {match[0]: match[1] for match in matches if match}
        ids = {name: save_id for name, save_id in all_ids.items() if (save_id == self.id) == own}
        for save_id in set(ids.values()):
            files.remove(self._claim(save_id))
        with suppress(ShardirError):  # the next save will try again
            current = manifest.current_id(self.path)
            if not own and not current:  # it is not known which save the folder needs
                return
            for name, save_id in ids.items():
                if save_id != current:
                    files.remove(self.path / name)


def _refuse_foreign_metadata(folder: Path) -> None:
    """Raises if the folder has a `.metadata` that another program wrote."""
    if (
        os.path.lexists(folder / metadata.NAME)
        and not manifest.current_id(folder)
        and not _is_ours_damaged(folder)
    ):
        raise ShardirError(
            f"{folder / metadata.NAME} was not written by shardir, and a save would replace it; "
            "save to another folder, or remove that file"
        )


def _is_ours_damaged(folder: Path) -> bool:
    """Whether `.metadata` cannot be decoded, and one of our manifests lies beside it."""
    if not any(re.fullmatch(manifest.ID, path.stem) for path in folder.glob("*.json")):
        return False
    try:
        metadata.decode((folder / metadata.NAME).read_bytes())
    except Exception:
        return True
    return False


def _require_complete(folder: Path, items: Mapping[str, Item], contents: manifest.Manifest) -> None:
    """Raises if the new checkpoint could not be loaded, before it replaces the earlier one."""
    if broken := [name for name, item in items.items() if not item.is_complete()]:
        raise ShardirError(
            f"the ranks' chunks do not cover {listed(broken)} exactly once, so {folder} is left "
            "as it was; this is a bug in shardir, and full_state_dict() still gives the weights"
        )
    for name, size in contents.sizes.items():
        if _size_of(folder / name) != size:
            raise ShardirError(
                f"rank 0 cannot see {folder / name}; all ranks must save to one shared folder"
            )


def _size_of(path: Path) -> int | None:
    """Returns None for a file that is not there. Another saver may remove one at any moment."""
    try:
        return path.stat().st_size
    except OSError:
        return None


def _plain_copy(record: Mapping[str, Any]) -> Any:
    """Returns the record as a load will see it. One that could not be loaded is refused now."""
    try:
        buffer = io.BytesIO()
        torch.save(record, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ShardirError(
            "extras may hold only tensors, numbers, strings and containers of those, since a "
            "load never runs code; pass an object's state_dict()"
        ) from error


def _items(values: Sequence[Variable], written: Sequence[Written]) -> dict[str, Item]:
    """Returns the entries of `.metadata`. The names of a tied weight share its chunks."""
    places: dict[str, list[ByteRange]] = defaultdict(list)
    for name, place, _ in written:
        places[name].append(place)
    items = {
        name: Item(value.shape, value.best.dtype, places[value.name])
        for value in values
        for name in value.names
    }
    return items | {manifest.RECORD: Item((), None, places[manifest.RECORD])}


def _manifest(encoded_metadata: bytes, written: Sequence[Written]) -> manifest.Manifest:
    contents = manifest.Manifest(zlib.crc32(encoded_metadata), {}, {})
    for _, place, checksum in written:
        contents.sizes[place.file] = place.start + place.length
        contents.checksums.setdefault(place.file, {})[str(place.start)] = checksum
    return contents
