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
"""A load verifies all that it needs before it changes anything. This much is kept, and the rest is read again."""


class CheckpointReader:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        data = folder.read(metadata.NAME)
        try:
            self.items, self.save_id = metadata.decode(data)
        except Exception as error:
            raise folder.damaged(metadata.NAME, str(error) or type(error).__name__) from None
        ours = self.save_id.startswith(manifest.PREFIX) or manifest.RECORD in self.items
        if ours and not folder.has(manifest.name_of(self.save_id)):
            raise folder.damaged(
                metadata.NAME, f"its manifest {manifest.name_of(self.save_id)} is missing"
            )
        self.manifest = manifest.read_manifest(folder, self.save_id, data) if ours else None
        self._kept: dict[ByteRange, torch.Tensor] = {}
        self._room = KEPT_BYTES

    def tensors(self) -> dict[str, Stored]:
        """The stored tensors by name. Tied names that were written once give the same object."""
        stored: dict[object, Stored] = {}
        return {
            name: stored.setdefault(
                (item.shape, *item.places), self._stored(name, item, item.dtype)
            )
            for name, item in self.items.items()
            if item.dtype is not None
        }

    def record(self) -> dict[str, Any] | None:
        """What our own checkpoints keep beside the tensors."""
        if self.manifest is None:
            return None
        place = self.items[manifest.RECORD].places[0]
        return self._decode(manifest.RECORD, place, self._checked(manifest.RECORD, place))

    def _stored(self, name: str, item: Item, dtype: torch.dtype) -> Stored:
        chunks = [
            Chunk(p.offsets, p.sizes, partial(self._read, name, p), partial(self._verify, name, p))
            for p in item.places
        ]
        if not item.is_complete():
            why = f"a shard of {name!r} is missing, overlaps another, or lies outside it"
            raise self.folder.damaged(metadata.NAME, why)
        return Stored(item.shape, dtype, chunks, (name,))

    def _verify(self, name: str, place: ByteRange) -> None:
        tensor = self._decode(name, place, self._checked(name, place))
        if (
            not isinstance(tensor, torch.Tensor)
            or tensor.shape != place.sizes
            or tensor.is_meta
            or tensor.is_sparse
        ):
            raise self.folder.damaged(
                place.file, f"{name!r} is not the tensor that {metadata.NAME} describes"
            )
        if tensor.nbytes <= self._room:
            self._kept[place] = tensor.detach()
            self._room -= tensor.nbytes

    def _read(self, name: str, place: ByteRange) -> torch.Tensor:
        if place in self._kept:
            return self._kept.pop(place)
        return self._decode(
            name, place, self.folder.read(place.file, place.start, place.length)
        ).detach()

    def _checked(self, name: str, place: ByteRange) -> bytes:
        data = self.folder.read(place.file, place.start, place.length)
        if self.manifest is None:
            intact, where = _is_intact_zip(data), "its own"
        else:
            intact = zlib.crc32(data) == self.manifest.checksums.get(place.file, {}).get(
                str(place.start)
            )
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
    """Checks the checksums of the zip archive that `torch.save` wrote, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unchecked = not any(member.CRC for member in archive.infolist())
            return unchecked or archive.testzip() is None
    except Exception:
        return False
