"""The `.metadata` file of `torch.distributed.checkpoint`: where each chunk of each entry lies.

It is a pickle. Reading it builds inert proxies for torch's classes, so no code runs, whatever the file says.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardir.checkpoint.chunks import tiles
from shardir.dialects.dist.layout import Shape

NAME = ".metadata"

_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"Path", "PosixPath", "WindowsPath"},
    "pathlib._local": {"Path", "PosixPath", "WindowsPath"},
}


class ByteRange(NamedTuple):
    """The bytes that `torch.save` wrote for one chunk."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


class Item(NamedTuple):
    """An entry. One that is no tensor has no dtype, and a single place."""

    shape: Shape
    dtype: torch.dtype | None
    places: list[ByteRange]

    def is_complete(self) -> bool:
        return tiles(self.shape, [(place.offsets, place.sizes) for place in self.places])


def encode(items: Mapping[str, Item], save_id: str) -> bytes:
    # torch.distributed.checkpoint takes a second to import, which only a save should pay.
    from torch.distributed.checkpoint import metadata as dcp

    from shardir.interop.private.checkpoint import CURRENT_DCP_VERSION, StorageInfo

    entries, storage = {}, {}
    for name, (shape, dtype, places) in items.items():
        if dtype is None:
            entries[name] = dcp.BytesStorageMetadata()
        else:
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(p.offsets), torch.Size(p.sizes)) for p in places
            ]
            entries[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(dtype), torch.Size(shape), chunks
            )
        for place in places:
            index = dcp.MetadataIndex(name, None if dtype is None else place.offsets)
            storage[index] = StorageInfo(place.file, place.start, place.length)
    paths = {name: (name,) for name in items}
    return pickle.dumps(
        dcp.Metadata(entries, paths, storage, dcp.StorageMeta(save_id=save_id), CURRENT_DCP_VERSION)
    )


def decode(data: bytes) -> tuple[dict[str, Item], str]:
    """The entries, and the id of the save. Malformed data may raise any exception."""
    root = _Unpickler(io.BytesIO(data)).load().state
    storage = {
        (key.state["fqn"], key.state.get("offset")): info.state
        for key, info in root["storage_data"].items()
    }
    items = {
        _typed(name, str): _item(name, entry.state, storage)
        for name, entry in root["state_dict_metadata"].items()
    }
    about = root.get("storage_meta")
    return items, _typed((about and about.state.get("save_id")) or "", str)


def _item(name: str, entry: dict[str, Any], storage: Mapping[Any, dict[str, Any]]) -> Item:
    if "chunks" not in entry:
        return Item((), None, [_place((), (), storage[name, None])])
    boxes = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
    places = [
        _place(offsets, sizes, storage[name, offsets]) for offsets, sizes in boxes if all(sizes)
    ]
    return Item(_size(entry["size"]), _typed(entry["properties"].state[0], torch.dtype), places)


def _place(offsets: Shape, sizes: Shape, info: dict[str, Any]) -> ByteRange:
    if info.get("transform_descriptors"):
        raise ValueError("compressed checkpoints are not supported")
    where = (
        _typed(info["relative_path"], str),
        _typed(info["offset"], int),
        _typed(info["length"], int),
    )
    return ByteRange(_size(offsets), _size(sizes), *where)


def _size(numbers: Any) -> Shape:
    return tuple(_typed(number, int) for number in numbers)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, but found {type(value).__name__}")
    return value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if name in _CLASSES.get(module, ()):
            return type(
                name, (_Inert,), {}
            )  # a class of its own, since a pickle can also assign to a class
        raise ValueError(
            f"it asks for {module}.{name}, which is no part of a checkpoint, and was not run"
        )


class _Inert:
    state: Any = {}

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state
