"""Tensors from outside the model, such as a teacher's weights.

A program reads them as state, which is supplied anew for each run.
"""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.eager.live.operands import expect_same
from shardir.eager.live.tensor import LiveTensor, ref_of, version_of
from shardir.eager.state.write_log import checksum_of
from shardir.runtime.executable import Executable
from shardir.runtime.shards import Shards, shards_in

MAX_COMPARED = 1 << 12
"""The largest CPU tensor that ranks compare before each run. Others are compared when changed."""

_compared_versions: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


@contextmanager
def supplying(executable: Executable, tensors: Sequence[torch.Tensor]) -> Generator[None]:
    """Makes `tensors` the program's captured state for the block. Collective.

    The program borrows their memory where it can. A CUDA graph needs fixed addresses, so it gets
    copies.
    """
    borrowed: list[tuple[dict[str, torch.Tensor], str]] = []
    for (name, layout), tensor in zip(executable.captured.items(), tensors, strict=True):
        _compare_if_changed(tensor, executable.world)
        for rank, shard in _shards(tensor, layout, executable.world).tensors.items():
            state = executable.envs[rank].state
            if not layout.holds(layout.mesh.coords(rank)):
                continue
            if executable.replays:
                state[name].copy_(shard)
            else:
                state[name] = shard.contiguous()
                borrowed.append((state, name))
    try:
        yield
    finally:
        for state, name in borrowed:
            del state[name]


def captured_details(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    """Returns the checksums of the small tensors, for the ranks to compare before a run."""
    return {
        f"checksum of {name}": f"{checksum_of(x):08x}"
        for name, x in tensors.items()
        if _is_small(x)
    }


def _is_small(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.numel() <= MAX_COMPARED


def _compare_if_changed(tensor: torch.Tensor, world: World) -> None:
    if world.runs_all_ranks or isinstance(tensor, LiveTensor) or _is_small(tensor):
        return
    version = 0 if tensor.is_inference() else version_of(tensor)()
    if _compared_versions.get(tensor) != version:
        _compared_versions[tensor] = version
        expect_same(world, "a tensor outside the model that it reads", tensor)


def _shards(tensor: torch.Tensor, layout: Layout, world: World) -> Shards:
    shards = shards_in(tensor, layout, world).cast(tensor.dtype)
    is_state = isinstance(tensor, LiveTensor) and ref_of(tensor).storage.on_write is not None
    # The step may update a model's state before it has read this.
    return shards.clone() if is_state else shards
