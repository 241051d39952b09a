"""Joining the other processes of a launch."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # pyright: ignore[reportPrivateImportUsage]
from torch.distributed.rendezvous import rendezvous

from shardir.errors import ShardirError


def from_environment(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdecimal():
        raise ShardirError(f"the environment variable {name} must be a number, not {text!r}; launch with torchrun")
    return int(text)


def initialize(device: torch.device, timeout: timedelta | None) -> None:
    """Makes the default process group."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        # Processes may start far apart, so a short timeout for steps must not apply here.
        store, rank, size = next(rendezvous("env://", timeout=max(timeout or timedelta(), dist.default_pg_timeout)))
        if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
            # torchrun's store outlives a restart, and still has the dead processes' addresses.
            store = PrefixStore(f"restart {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    except (RuntimeError, ValueError) as error:
        raise ShardirError(f"cannot join the other processes: {error}") from error
