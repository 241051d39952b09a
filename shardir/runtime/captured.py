"""Tensors from outside the model, such as a teacher's weights. A program reads them as state, supplied for each run."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager

import torch

from shardir.dialects.dist.layout import Layout
from shardir.runtime.distributed.world import World
from shardir.runtime.executable import Executable
from shardir.runtime.live.shards import Shards
from shardir.runtime.live.tensor import LiveTensor, ref_of, shards_in
from shardir.runtime.state.write_log import checksum_of

MAX_COMPARED = 1 << 12
"""The ranks compare a captured tensor of up to this many elements, unless that would wait for a GPU."""


@contextmanager
def supplying(executable: Executable, tensors: Sequence[torch.Tensor]) -> Generator[None]:
    """The program borrows the tensors' memory where it can. A CUDA graph needs fixed addresses, so it gets copies."""
    borrowed: list[tuple[dict[str, torch.Tensor], str]] = []
    for (name, layout), tensor in zip(executable.captured.items(), tensors, strict=True):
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
    """For `World.in_step`."""
    small = {n: x for n, x in tensors.items() if type(x) is torch.Tensor and x.is_cpu and x.numel() <= MAX_COMPARED}
    return {f"checksum of {name}": f"{checksum_of(tensor):08x}" for name, tensor in small.items()}


def _shards(tensor: torch.Tensor, layout: Layout, world: World) -> Shards:
    shards = shards_in(tensor, layout, world).cast(tensor.dtype)
    is_state = isinstance(tensor, LiveTensor) and ref_of(tensor).storage.on_write is not None
    return shards.clone() if is_state else shards  # the step may update its state before it has read this
