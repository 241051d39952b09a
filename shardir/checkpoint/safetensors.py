"""Folders of safetensors, as Hugging Face saves them.

The library's writer needs every tensor in memory. Its reader keeps all that it has read resident,
or else reads a whole tensor for each slice, as `benchmarks/safetensors_readers.py` measures. So
this file streams the format itself: 8 bytes of length, a JSON header, then the raw tensors.
"""

import ctypes
import json
import math
from collections.abc import Mapping
from functools import partial

import torch

from shardir.checkpoint.chunks import Chunk, Stored, row_ranges
from shardir.checkpoint.files import Folder
from shardir.dialects.dist.layout import Shape
from shardir.support.errors import ShardirError

FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
ENTRY_FILES = (INDEX, FILE, ADAPTER)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}

# A rank reads each chunk that its shard touches. Any range of a file can be read, so chunks can be
# small.
_MOST_CHUNK_BYTES = 1 << 20
_LEAST_CHUNKS = 8
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def read_folder(folder: Folder) -> dict[str, Stored]:
    """Returns the tensors of a folder's model file, or of its index, or of its only safetensors."""
    for name in (FILE, INDEX):
        if folder.has(name):
            return read_file(folder, name)
    files = list(folder.path.glob("*.safetensors"))
    if len(files) == 1:
        return read_file(folder, files[0].name)
    raise ShardirError(f"{folder.path} holds no checkpoint: it has no .metadata, {FILE} or {INDEX}")


def read_file(folder: Folder, file: str) -> dict[str, Stored]:
    """Returns the tensors of one safetensors file, or of all those that an index names."""
    return _read_index(folder) if file == INDEX else read_tensors(folder, file)


def read_tensors(folder: Folder, file: str) -> dict[str, Stored]:
    """Returns the tensors of one safetensors file. Only its header is read now."""
    length = int.from_bytes(folder.read(file, 0, 8), "little")
    try:
        header = json.loads(folder.read(file, 8, length))
        header.pop("__metadata__", None)
        base = 8 + length
        return {name: _stored(folder, file, base, name, fields) for name, fields in header.items()}
    except _MALFORMED as error:
        why = f"its header is malformed ({type(error).__name__}: {error})"
        raise folder.damaged(file, why) from None


def shard(tensors: Mapping[str, Stored], limit: int) -> dict[str, dict[str, Stored]]:
    """Returns the tensors in files, under the names that Hugging Face gives those.

    A file has at most `limit` bytes of tensors, or else one tensor.
    """
    shards: list[dict[str, Stored]] = [{}]
    size = 0
    for name, stored in tensors.items():
        if shards[-1] and size + _nbytes(stored) > limit:
            shards.append({})
            size = 0
        shards[-1][name] = stored
        size += _nbytes(stored)
    if len(shards) == 1:
        return {FILE: shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": part
        for number, part in enumerate(shards, 1)
    }


def index_of(shards: Mapping[str, Mapping[str, Stored]]) -> dict[str, object]:
    """Returns the contents of the index, given the tensors of each file."""
    total = sum(_nbytes(stored) for tensors in shards.values() for stored in tensors.values())
    homes = {name: file for file, tensors in shards.items() for name in tensors}
    return {"metadata": {"total_size": total}, "weight_map": homes}


def aligned(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the tensors with the wider elements first, which keeps each one aligned in a file."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))


def header_of(tensors: Mapping[str, Stored]) -> bytes:
    """Returns the bytes that precede the tensors in a file. They must follow in this order."""
    spellings = {dtype: spelling for spelling, dtype in _DTYPES.items()}
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, stored in tensors.items():
        if stored.dtype not in spellings:
            raise ShardirError(f"safetensors cannot hold {name!r}, which is {stored.dtype}")
        start = end
        end += _nbytes(stored)
        fields[name] = {
            "dtype": spellings[stored.dtype],
            "shape": stored.shape,
            "data_offsets": (start, end),
        }
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)  # so that the first tensor is aligned
    return len(text).to_bytes(8, "little") + text


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns the memory of a contiguous CPU tensor, which the caller must keep alive.

    It does without NumPy, which may be absent and lacks bf16.
    """
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))


def _nbytes(stored: Stored) -> int:
    return math.prod(stored.shape) * stored.dtype.itemsize


def _read_index(folder: Folder) -> dict[str, Stored]:
    try:
        homes = json.loads(folder.read(INDEX))["weight_map"]
        files = {file: read_tensors(folder, file) for file in dict.fromkeys(homes.values())}
    except _MALFORMED as error:
        raise folder.damaged(INDEX, f"{type(error).__name__}: {error}") from None
    for name, file in homes.items():
        if name not in files[file]:
            raise folder.damaged(file, f"it lacks {name!r}, which {INDEX} places there")
    return {name: files[file][name] for name, file in homes.items()}


def _stored(folder: Folder, file: str, base: int, name: str, fields: dict) -> Stored:
    """Returns the tensor that an entry of a header describes. Its offsets count from `base`."""
    dtype = _DTYPES[fields["dtype"]]
    shape = tuple(fields["shape"])
    start, end = fields["data_offsets"]
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, end))
    if not are_counts or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the shape of {name!r} does not fit its bytes")
    folder.require(file, base + start, end - start)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(offsets: Shape, sizes: Shape) -> torch.Tensor:
        first_row = offsets[0] if offsets else 0
        data = torch.empty(sizes, dtype=dtype, device="cpu")
        folder.read_into(file, base + start + first_row * row_bytes, bytes_of(data))
        return data

    chunk_bytes = min(max((end - start) // _LEAST_CHUNKS, 1), _MOST_CHUNK_BYTES)
    chunks = [
        Chunk(offsets, sizes, partial(read, offsets, sizes), verify=lambda: None)
        for offsets, sizes in row_ranges(shape, dtype.itemsize, chunk_bytes)
    ]
    return Stored(shape, dtype, chunks, (name,))
