"""Reading a folder that `torch.distributed.checkpoint` or we wrote."""

import io
import zipfile
import zlib
from functools import partial
from typing import Any

import torch

from shardir.checkpoint import manifest, metadata
from shardir.checkpoint.chunks import Chunk, Stored
from shardir.checkpoint.files import Folder
from shardir.checkpoint.metadata import ByteRange, Item
from shardir.support.errors import ShardirError

KEPT_BYTES = 256 << 20
"""A load verifies all that it needs before it changes anything.

This much of what it has verified stays in memory, and the rest is read again.
"""


class CheckpointReader:
    """Gives the tensors and the record of a checkpoint, whose chunks are read on demand.

    It checks our own checkpoints against their manifest, and others against the checksums that
    `torch.save` writes.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        data = folder.read(metadata.NAME)
        try:
            self.items, self.save_id = metadata.decode(data)
        except Exception as error:
            raise folder.damaged(metadata.NAME, str(error) or type(error).__name__) from None
        self.manifest = None
        if self.save_id.startswith(manifest.PREFIX) or manifest.RECORD in self.items:
            name = manifest.name_of(self.save_id)
            if not folder.has(name):
                raise folder.damaged(metadata.NAME, f"its manifest {name} is missing")
            self.manifest = manifest.read_manifest(folder, self.save_id, data)
        self._kept: dict[ByteRange, torch.Tensor] = {}
        self._room = KEPT_BYTES

    def tensors(self) -> dict[str, Stored]:
        """Returns the tensors by name. Tied names that were written once give the same object."""
        by_place: dict[object, Stored] = {}
        by_name: dict[str, Stored] = {}
        for name, item in self.items.items():
            if item.dtype is not None:
                stored = self._stored(name, item, item.dtype)
                by_name[name] = by_place.setdefault((item.shape, *item.places), stored)
        return by_name

    def record(self) -> dict[str, Any] | None:
        """Returns what our own checkpoints keep beside the tensors, or None for another's."""
        if self.manifest is None:
            return None
        place = self.items[manifest.RECORD].places[0]
        return self._decode(manifest.RECORD, place, self._checked(manifest.RECORD, place))

    def _stored(self, name: str, item: Item, dtype: torch.dtype) -> Stored:
        chunks = []
        for place in item.places:
            read = partial(self._read, name, place)
            verify = partial(self._verify, name, place)
            chunks.append(Chunk(place.offsets, place.sizes, read, verify))
        if not item.is_complete():
            why = f"a shard of {name!r} is missing, overlaps another, or lies outside it"
            raise self.folder.damaged(metadata.NAME, why)
        return Stored(item.shape, dtype, chunks, (name,))

    def _verify(self, name: str, place: ByteRange) -> None:
        """Raises unless a chunk is intact. It keeps the chunk for `_read` while there is room."""
        tensor = self._decode(name, place, self._checked(name, place))
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.shape != place.sizes
            or tensor.is_meta
            or tensor.is_sparse
        ):
            why = f"{name!r} is not the tensor that {metadata.NAME} describes"
            raise self.folder.damaged(place.file, why)
        if tensor.nbytes <= self._room:
            self._kept[place] = tensor.detach()
            self._room -= tensor.nbytes

    def _read(self, name: str, place: ByteRange) -> torch.Tensor:
        if place in self._kept:
            return self._kept.pop(place)
        data = self.folder.read(place.file, place.start, place.length)
        return self._decode(name, place, data).detach()

    def _checked(self, name: str, place: ByteRange) -> bytes:
        """Returns a chunk's bytes, or raises if their checksum is wrong."""
        data = self.folder.read(place.file, place.start, place.length)
        if self.manifest is None:
            intact = _is_intact_zip(data)
            where = "its own"
        else:
            expected = self.manifest.checksums.get(place.file, {}).get(str(place.start))
            intact = zlib.crc32(data) == expected
            where = f"the one in {manifest.name_of(self.save_id)}"
        if not intact:
            raise self.folder.damaged(place.file, f"the checksum of {name!r} is not {where}")
        return data

    def _decode(self, name: str, place: ByteRange, data: bytes) -> Any:
        try:
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception as error:
            raise ShardirError(
                f"{name!r} in {self.folder.path / place.file} is not plain data; nothing was run"
            ) from error


def _is_intact_zip(data: bytes) -> bool:
    """Whether an archive from `torch.save` has the right checksums, which `torch.load` ignores.

    An archive that was written without any passes.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unchecked = not any(member.CRC for member in archive.infolist())
            return unchecked or archive.testzip() is None
    except Exception:
        return False
