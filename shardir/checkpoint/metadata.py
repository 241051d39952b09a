"""The `.metadata` file of `torch.distributed.checkpoint`: where each chunk of each entry lies.

It is a pickle. Reading it builds inert proxies for torch's classes, so no code runs, whatever the
file says.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardir.checkpoint.chunks import tiles
from shardir.dialects.dist.layout import Shape

NAME = ".metadata"

# The names that a checkpoint's pickle may ask for, by module.
_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "BytesStorageMetadata",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"Path", "PosixPath", "WindowsPath"},
    "pathlib._local": {"Path", "PosixPath", "WindowsPath"},
}


class ByteRange(NamedTuple):
    """One chunk: where it lies in its tensor, and where `torch.save` wrote it in a file."""

    offsets: Shape
    sizes: Shape
    file: str
    start: int
    length: int


class Item(NamedTuple):
    """One named entry of a checkpoint. One that is no tensor has no dtype, and a single place."""

    shape: Shape
    dtype: torch.dtype | None
    places: list[ByteRange]

    def is_complete(self) -> bool:
        """Whether the chunks cover the tensor exactly once."""
        return tiles(self.shape, [(place.offsets, place.sizes) for place in self.places])


def encode(items: Mapping[str, Item], save_id: str) -> bytes:
    """Returns the contents of a `.metadata` that torch's own reader accepts."""
    # torch.distributed.checkpoint takes a second to import, which only a save should pay.
    from torch.distributed.checkpoint import metadata as dcp

    from shardir.interop.private.checkpoint import CURRENT_DCP_VERSION, StorageInfo

    entries = {}
    storage = {}
    for name, (shape, dtype, places) in items.items():
        if dtype is None:
            entries[name] = dcp.BytesStorageMetadata()
        else:
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(place.offsets), torch.Size(place.sizes))
                for place in places
            ]
            properties = dcp.TensorProperties(dtype)
            entries[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for place in places:
            index = dcp.MetadataIndex(name, None if dtype is None else place.offsets)
            storage[index] = StorageInfo(place.file, place.start, place.length)
    paths = {name: (name,) for name in items}
    about = dcp.StorageMeta(save_id=save_id)
    return pickle.dumps(dcp.Metadata(entries, paths, storage, about, CURRENT_DCP_VERSION))


def decode(data: bytes) -> tuple[dict[str, Item], str]:
    """Returns the entries, and the id of the save or "". Malformed data may raise any exception."""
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
    save_id = about.state.get("save_id") if about else None
    return items, _typed(save_id or "", str)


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
    file = _typed(info["relative_path"], str)
    start = _typed(info["offset"], int)
    length = _typed(info["length"], int)
    return ByteRange(_size(offsets), _size(sizes), file, start, length)


def _size(numbers: Any) -> Shape:
    return tuple(_typed(number, int) for number in numbers)


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected {kind.__name__}, but found {type(value).__name__}")
    return value


class _Unpickler(pickle.Unpickler):
    """Resolves only the names that a checkpoint needs, and none of them to torch's own code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if name in _CLASSES.get(module, ()):
            # Each gets a class of its own, since a pickle can also assign to a class.
            return type(name, (_Inert,), {})
        raise ValueError(
            f"it asks for {module}.{name}, which is no part of a checkpoint, and was not run"
        )


class _Inert:
    """Stands in for one of torch's objects, and only keeps its pickled fields, in `state`."""

    state: Any = {}

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state
