"""Writing the weights as a folder that `from_pretrained` loads."""

import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from shardir.errors import ShardirError
from shardir.runtime.checkpoint import files, safetensors
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.world import World
from shardir.runtime.state.sharded import ShardedState, Variable

ConfigWriter = Callable[[Path, torch.dtype], None]


def save_pretrained(
    state: ShardedState, world: World, path: Path, dtype: torch.dtype | None, write_config: ConfigWriter | None
) -> None:
    """Rank 0 streams the tensors into one file, so no rank ever holds more than one of them whole."""

    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ShardirError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")

    def dtype_of(value: Variable) -> torch.dtype:
        return dtype if dtype and value.best.dtype.is_floating_point else value.best.dtype

    # Wider elements go first, which keeps every tensor aligned.
    values = sorted(state.weights, key=lambda value: -dtype_of(value).itemsize)
    header = safetensors.header_of({value.name: (value.shape, dtype_of(value)) for value in values})
    tensors = (world.whole(v.best.layout, v.best.dtype, state.held(v.best)).to(dtype_of(v)) for v in values)

    def write() -> None:
        try:
            if 0 in world.ranks:
                _write(path, header, tensors)
            if 0 in world.ranks and write_config:
                floats = [dtype_of(value) for value in values if value.best.dtype.is_floating_point]
                with files.named_errors("write the configuration to", path):
                    write_config(path, floats[0] if floats else torch.float32)
        finally:
            for _ in tensors:  # every rank takes part in every gather, also after a failed write
                pass

    together(world.all_gather_object, write)


def _write(path: Path, header: bytes, tensors: Iterator[torch.Tensor]) -> None:
    files.make_folder(path)
    temporary = path / f".{safetensors.FILE}.{secrets.token_hex(8)}.tmp"
    with files.created(temporary) as file:
        file.write(header)
        for tensor in tensors:
            dense = tensor.cpu().contiguous()
            file.write(safetensors.bytes_of(dense))
    try:
        files.publish(temporary, path / safetensors.FILE)
    finally:
        files.remove(temporary)
