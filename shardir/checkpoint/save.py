"""Saving: each process writes its own blocks to a new file, and one rename commits them all.

Until `.metadata` is replaced, the folder holds the earlier checkpoint whole; afterwards, the new one.
Rank 0 holds the folder's lock from before the first file is written until the earlier checkpoint is removed.

The file that will be renamed is made first, and empty. It is the save's claim: whoever removes it stops the save from
ever being committed, and may then remove its other files. So two savers are safe even without the lock.
"""

import io
import math
import operator
import os
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from shardir.checkpoint import files, manifest, metadata
from shardir.checkpoint.chunks import row_ranges
from shardir.checkpoint.lock import locked, overtaken
from shardir.checkpoint.metadata import ByteRange, Item
from shardir.comm.agreement import Exchange, gather, together
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.mesh import position_along
from shardir.runtime.sharded_state import ShardedState, Variable, listed, window
from shardir.support.errors import ShardirError

_OURS = re.compile(rf"({manifest.ID})\.(json|exported|tmp|[0-9]+\.distcp)")


class PendingChunk(NamedTuple):
    name: str
    offsets: Shape
    data: Any
    """A tensor, or the record."""


class Written(NamedTuple):
    name: str
    place: ByteRange
    checksum: int


class Save:
    """One save. Making it is collective, and so is `run`, which may go on in another thread with a `snapshot`."""

    def __init__(
        self,
        state: ShardedState,
        exchange: Exchange,
        path: Path,
        record: Mapping[str, Any],
        snapshot: bool,
    ) -> None:
        self.path, self.exchange, self.process = path, exchange, min(state.shards)
        self.values = [*state.weights, *state.slots]
        self.pieces = list(_own_pieces(state, self.values))
        with ExitStack() as lock:
            self.id = gather(exchange, lambda: self._begin(state, record, snapshot, lock))[0]
            self._lock = lock.pop_all()

    def run(self) -> None:
        with self._lock:
            written = self._write_everywhere()
            together(self.exchange, lambda: self._commit(written) if self.process == 0 else None)

    def _write_everywhere(self) -> list[Written]:
        try:
            return [chunk for chunks in gather(self.exchange, self._write) for chunk in chunks]
        except ShardirError:
            if self.process == 0:  # no other rank can know that the save will not be committed
                self._sweep(own=True)
            raise
        finally:
            self.pieces = []

    @property
    def _file(self) -> str:
        return f"{self.id}.{self.process}.distcp"

    def _begin(
        self, state: ShardedState, record: Mapping[str, Any], snapshot: bool, lock: ExitStack
    ) -> str:
        save_id = manifest.PREFIX + secrets.token_hex(8)
        if snapshot:
            self.pieces = [
                piece._replace(data=_packed(piece.data, copy=True)) for piece in self.pieces
            ]
        if self.process == 0:
            slots = {value.name: value.best.of for value in state.slots}
            self.pieces.append(
                PendingChunk(manifest.RECORD, (), _plain_copy({**record, "slots": slots}))
            )
            lock.enter_context(locked(self.path))
            _refuse_foreign_metadata(self.path)
            lock.callback(files.remove, self._claim(save_id))
            files.append(self._claim(save_id), b"")
        files.make_folder(self.path)
        return save_id

    def _claim(self, save_id: str) -> Path:
        return self.path / f"{save_id}.tmp"

    def _write(self) -> list[Written]:
        if not self.pieces:
            return []
        with files.created(self.path / self._file) as file:
            return [_append(file, self._file, piece) for piece in self.pieces]

    def _commit(self, written: Sequence[Written]) -> None:
        items = _items(self.values, written)
        encoded = metadata.encode(items, self.id)
        contents = _manifest(encoded, written)
        claim = self._claim(self.id)
        try:
            with overtaken(claim):
                _require_complete(self.path, items, contents)
                with files.created(self.path / manifest.name_of(self.id)) as file:
                    file.write(contents.encode())
                files.fill(claim, encoded)
                files.publish(claim, self.path / metadata.NAME)
        except ShardirError:
            self._sweep(own=True)
            raise
        self._sweep(own=False)

    def _sweep(self, own: bool) -> None:
        """Removes this save's files, or those of all others: the earlier checkpoint's, and what crashes left.

        Another saver may commit at any moment until its claim is gone. Only after that is it known which save stays.
        """
        matches = (_OURS.fullmatch(path.name) for path in self.path.glob(f"{manifest.PREFIX}*"))
        ids = {match[0]: match[1] for match in matches if match and (match[1] == self.id) == own}
        for save_id in set(ids.values()):
            files.remove(self._claim(save_id))
        with suppress(ShardirError):  # the next save will try again
            current = manifest.current_id(self.path)
            for name, save_id in ids.items():
                if save_id != current and (own or current):
                    files.remove(self.path / name)


def _refuse_foreign_metadata(folder: Path) -> None:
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
    if not any(re.fullmatch(manifest.ID, path.stem) for path in folder.glob("*.json")):
        return False
    try:
        metadata.decode((folder / metadata.NAME).read_bytes())
    except Exception:
        return True
    return False


def _require_complete(folder: Path, items: Mapping[str, Item], contents: manifest.Manifest) -> None:
    """Refuses to replace a checkpoint with one that could not be loaded."""
    if broken := [name for name, item in items.items() if not item.is_complete()]:
        raise ShardirError(
            f"the ranks' chunks do not cover {listed(broken)} exactly once, so {folder} is left as it was; "
            "this is a bug in shardir, and full_state_dict() still gives the weights"
        )
    for name, size in contents.sizes.items():
        if not os.path.isfile(folder / name) or os.path.getsize(folder / name) != size:
            raise ShardirError(
                f"rank 0 cannot see {folder / name}; all ranks must save to one shared folder"
            )


def _own_pieces(state: ShardedState, values: Sequence[Variable]) -> Iterator[PendingChunk]:
    """What this process writes. Among replicas, each chunk goes to the one that has the fewest bytes so far."""
    loads: dict[object, list[int]] = {}
    for value in values:
        layout = value.best.layout
        replicas = tuple(axis for axis in layout.replica_axes if axis in layout.mesh.process_axes)
        load = loads.setdefault(
            (replicas, layout.at), [0] * math.prod(axis.size for axis in replicas)
        )
        writer = load.index(min(load))
        load[writer] += layout.largest_shard * value.best.dtype.itemsize
        for rank, box, block in state.blocks(value.best):
            if position_along(replicas, layout.mesh.coords(rank)) == writer:
                for at, sizes in row_ranges(box.sizes, block.itemsize):
                    yield PendingChunk(
                        value.name,
                        tuple(map(operator.add, box.offsets, at)),
                        window(block, at, sizes),
                    )


def _packed(data: Any, copy: bool = False) -> Any:
    """A tensor with a storage of its own, since `torch.save` writes all of a view's storage."""
    if not isinstance(data, torch.Tensor):
        return data
    copy = copy or data.untyped_storage().nbytes() != data.nbytes
    return data.to("cpu", memory_format=torch.contiguous_format, copy=copy)


def _plain_copy(record: Mapping[str, Any]) -> Any:
    """The record as a load will see it, so that a checkpoint that could not be loaded is refused now."""
    try:
        torch.save(record, buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except Exception as error:
        raise ShardirError(
            "extras may hold only tensors, numbers, strings and containers of those, since a load never runs code; "
            "pass an object's state_dict()"
        ) from error


class _Sink:
    """A stream that checksums what passes, and holds back an `OSError`, which `torch.save` would garble."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            self.file.write(data)
        except OSError as error:
            self.error = self.error or error
        return len(data)

    def flush(self) -> None:
        pass


def _append(file: BinaryIO, file_name: str, piece: PendingChunk) -> Written:
    start, sink = file.tell(), _Sink(file)
    torch.save(_packed(piece.data), sink)  # pyright: ignore[reportArgumentType]
    if sink.error:
        raise sink.error
    sizes = tuple(piece.data.shape) if isinstance(piece.data, torch.Tensor) else ()
    return Written(
        piece.name,
        ByteRange(piece.offsets, sizes, file_name, start, file.tell() - start),
        sink.checksum,
    )


def _items(values: Sequence[Variable], written: Sequence[Written]) -> dict[str, Item]:
    places: dict[str, list[ByteRange]] = defaultdict(list)
    for name, place, _ in written:
        places[name].append(place)
    items = {name: Item(v.shape, v.best.dtype, places[v.name]) for v in values for name in v.names}
    return items | {manifest.RECORD: Item((), None, places[manifest.RECORD])}


def _manifest(encoded_metadata: bytes, written: Sequence[Written]) -> manifest.Manifest:
    contents = manifest.Manifest(zlib.crc32(encoded_metadata), {}, {})
    for _, place, checksum in written:
        contents.sizes[place.file] = place.start + place.length
        contents.checksums.setdefault(place.file, {})[str(place.start)] = checksum
    return contents
