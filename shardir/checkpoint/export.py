"""Writing the weights as a folder that `from_pretrained` loads.

Rank 0 writes one tensor after another into a staging folder, and moves the files into place at the
end. A rank holds whole only the weights that the tensor being written is made from.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from shardir.checkpoint import files, manifest, safetensors
from shardir.checkpoint.chunks import Stored, one_chunk, read_whole
from shardir.checkpoint.formats import WeightFormat
from shardir.checkpoint.staging import Staging
from shardir.comm.agreement import together
from shardir.comm.world import World
from shardir.passes.spec import parse_quantity
from shardir.runtime.sharded_state import ShardedState
from shardir.support.errors import ShardirError

_MODEL_FILES = re.compile(r"model((-[0-9a-f]{8})?-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

Contents = dict[str, dict[str, Stored]]
"""The tensors of each file, in the order in which they are written."""


class Export:
    """One `save_pretrained`. `run` is collective."""

    def __init__(
        self, state: ShardedState, world: World, path: Path, weight_format: WeightFormat
    ) -> None:
        self._state = state
        self._world = world
        self._path = path
        self._format = weight_format
        self._weights = {weight.name: weight for weight in state.weights}
        self._gathered: dict[str, torch.Tensor] = {}
        """The weights, whole, that the tensor being written is made from."""
        self._staging = Staging(path)

    def run(self, dtype: torch.dtype | None, max_shard_size: int | str) -> None:
        plan = partial(self._plan, dtype, max_shard_size)
        contents, orders = together(self._world.all_gather_object, plan, _order)
        if any(order != orders[0] for order in orders):
            raise ShardirError(
                "the ranks would write different tensors; give them all the same model and "
                "configuration"
            )
        with ExitStack() as stack:
            self._on_rank_0(lambda: stack.enter_context(self._staging.opened(contents)))
            for file, tensors in contents.items():
                self._write(file, tensors)
            self._on_rank_0(partial(self._finish, contents))

    def _plan(self, dtype: torch.dtype | None, max_shard_size: int | str) -> Contents:
        """Returns what each file will hold. It reads no weight, and does not communicate."""
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ShardirError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        limit = _parse_size(max_shard_size)
        tensors: dict[str, Stored] = {}
        for name, weight in self._weights.items():
            own = dtype if dtype and weight.best.dtype.is_floating_point else weight.best.dtype
            stored = one_chunk(weight.shape, own, partial(self._read, name, own), (name,))
            tensors |= dict.fromkeys(weight.names, stored)
        names = [weight.names for weight in self._weights.values()]
        contents = self._format.to_files(tensors, names)
        if safetensors.FILE in contents:
            contents |= safetensors.shard(contents.pop(safetensors.FILE), limit)
        return {file: safetensors.aligned(tensors) for file, tensors in contents.items()}

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        # Replacing the gathered tensor frees it on the GPU.
        self._gathered[name] = self._gathered[name].to("cpu", dtype)
        return self._gathered[name]

    def _write(self, file: str, tensors: Mapping[str, Stored]) -> None:
        self._on_rank_0(lambda: self._staging.append(file, safetensors.header_of(tensors)))
        for stored in tensors.values():
            self._gather(stored.sources)
            self._on_rank_0(partial(self._append, file, stored))
        self._on_rank_0(partial(self._staging.append, file, b"", sync=True))

    def _append(self, file: str, stored: Stored) -> None:
        dense = read_whole(stored).contiguous()  # the name keeps it alive under `bytes_of`
        self._staging.append(file, safetensors.bytes_of(dense))

    def _gather(self, names: tuple[str, ...]) -> None:
        """Gathers these weights on every rank, after it has freed any others."""
        self._gathered = {name: tensor for name, tensor in self._gathered.items() if name in names}
        for name in names:
            if name not in self._gathered:
                entry = self._weights[name].best
                shards = self._state.held(entry)
                self._gathered[name] = self._world.whole(entry.layout, entry.dtype, shards)

    def _finish(self, contents: Contents) -> None:
        """Writes the configuration, and moves the staged files into place. Only rank 0 calls it."""
        dtypes = [stored.dtype for tensors in contents.values() for stored in tensors.values()]
        floats = (dtype for dtype in dtypes if dtype.is_floating_point)
        widest = max(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)
        # Nothing in the destination may change until no other export can finish.
        self._staging.stop_the_others()
        with files.named_errors("write the configuration to", self._path):
            self._format.write_config(self._path, widest)
        # The marker precedes the weights, so that no crash leaves newer weights without it.
        if save_id := manifest.current_id(self._path):
            files.append(self._path / manifest.export_marker(save_id), b"")
        _publish(self._staging, self._path, contents)

    def _on_rank_0(self, work: Callable[[], object]) -> None:
        """Does `work` on rank 0, while the others wait on the host.

        If they went on, they would queue all their gathers, and those would share one timeout.
        """
        together(self._world.all_gather_object, lambda: work() if 0 in self._world.ranks else None)


def _order(contents: Contents) -> list[tuple[str, ...]]:
    """Returns what decides the collectives of an export, which all ranks must agree on."""
    return [
        (file, *stored.sources) for file, tensors in contents.items() for stored in tensors.values()
    ]


def _parse_size(size: object) -> int:
    try:
        if (count := parse_quantity(str(size))) > 0:
            return count
    except (ValueError, OverflowError):
        pass
    raise ShardirError(
        f"max_shard_size must be a positive number of bytes, or text such as '5GB', not {size!r}"
    )


def _publish(staging: Staging, folder: Path, contents: Contents) -> None:
    """Moves the staged files into place, and removes the model files of an earlier export.

    One rename commits the weights: that of the only model file, or that of the index. Until then
    the earlier export is whole, since no shard takes the name of a file that is there.
    """
    shards = [name for name in contents if _MODEL_FILES.fullmatch(name)]
    final_names = {name: name for name in contents}
    if len(shards) > 1:
        final_names |= _free_names(shards, folder)
        index = safetensors.index_of({final_names[name]: contents[name] for name in shards})
        staging.append(safetensors.INDEX, json.dumps(index, indent=2).encode(), sync=True)
        final_names[safetensors.INDEX] = safetensors.INDEX
    for name, final_name in final_names.items():
        staging.publish(name, final_name)
    if not shards:  # the export of an adapter leaves a model beside it alone
        return
    earlier = set(filter(_MODEL_FILES.fullmatch, os.listdir(folder))) - {*final_names.values()}
    # An index goes first, so that it never names a shard that has gone.
    for name in sorted(earlier, key=lambda name: name != safetensors.INDEX):
        staging.remove(name)


def _free_names(shards: list[str], folder: Path) -> dict[str, str]:
    """Returns a name for each shard that no file has: its own, or else one with a random tag."""
    if not any((folder / name).exists() for name in shards):
        return {name: name for name in shards}
    tag = secrets.token_hex(4)
    return {name: name.replace("model-", f"model-{tag}-") for name in shards}
