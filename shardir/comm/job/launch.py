"""Joining the other processes of a launch, each on a device of its own."""

import os
import socket
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from shardir.support.errors import ShardirError

_POLL_SECONDS = 0.05


def from_environment(name: str) -> int:
    """Returns a number that the launcher has put in the environment, such as `WORLD_SIZE`."""
    if not (text := os.environ.get(name, "")).isdecimal():
        raise ShardirError(
            f"the environment variable {name} must be a number, not {text!r}; launch with torchrun"
        )
    return int(text)


def initialize(device: torch.device, timeout: timedelta | None) -> None:
    """Makes the default process group."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    # Processes may start far apart, so a short timeout for steps must not apply here.
    timeout = max(timeout or timedelta(), dist.default_pg_timeout)
    try:
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        store = PrefixStore(fresh_prefix(store, rank, size), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise ShardirError(f"cannot join the other processes: {error}") from error


def fresh_prefix(store: Store, rank: int, size: int) -> str:
    """Returns a prefix for keys that all live ranks share, and that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead processes' addresses in it, and its restart
    count differs between nodes. So rank 0 offers a random name. The others may still read an old
    offer, and so each answers with a random name of its own, which only a live rank 0 can confirm.
    """
    name = f"shardir/{uuid.uuid4().hex}"
    if rank == 0:
        store.set("shardir/offer", name)
        answers = [store.get(f"{name}/answer/{other}").decode() for other in range(1, size)]
        for answer in answers:
            store.set(f"{answer}/confirmed", name)
        return name
    timeout = store.timeout  # pyright: ignore[reportAttributeAccessIssue]
    deadline = time.monotonic() + timeout.total_seconds()
    while not store.check([f"{name}/confirmed"]):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not all of them started within {timeout}")
        store.set(f"{store.get('shardir/offer').decode()}/answer/{rank}", name)
        time.sleep(_POLL_SECONDS)
    return store.get(f"{name}/confirmed").decode()


def choose_device(wanted: torch.device | str | None, use_local_rank: bool) -> torch.device:
    """Returns this process's device: `wanted`, or by default a GPU if there is one.

    With `use_local_rank`, a GPU without an index is the one that `LOCAL_RANK` names.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    default = "cuda" if gpus else "cpu"
    try:
        device = torch.device(default if wanted is None else wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ShardirError(
            f"unsupported device {wanted!r}; the choices are 'cpu', 'cuda' and 'cuda:N'"
        )
    if device.type == "cpu":
        return torch.device("cpu")
    if not gpus:
        raise ShardirError("there is no CUDA device here; pass device='cpu'")
    index = _own_gpu(gpus, use_local_rank) if device.index is None else device.index
    if index >= gpus:
        raise ShardirError(
            f"this process needs cuda:{index}, but the node has {gpus} GPUs; start one process a "
            "GPU"
        )
    return torch.device("cuda", index)


def _own_gpu(gpus: int, use_local_rank: bool) -> int:
    # A launcher may show each process only its own GPU.
    if use_local_rank and os.environ.get("LOCAL_RANK") and gpus > 1:
        return from_environment("LOCAL_RANK")
    return torch.cuda.current_device()


def gpu_identity(device: torch.device) -> tuple[str, str]:
    """Returns the host and the GPU, as NCCL tells them apart."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    return host, str(torch.cuda.get_device_properties(device).uuid)


def require_a_gpu_each(identities: Sequence[tuple[str, str]]) -> None:
    """Raises if two ranks have the same `gpu_identity`."""
    owners: dict[tuple[str, str], int] = {}
    for rank, identity in enumerate(identities):
        if (owner := owners.setdefault(identity, rank)) != rank:
            raise ShardirError(
                f"rank {owner} and rank {rank} are on the same GPU of {identity[0]}, but NCCL "
                "needs a GPU for each rank; start one process a GPU, with LOCAL_RANK set as "
                "torchrun does or with device='cuda:N'. To try a mesh on one GPU, run plain "
                "python, which simulates the ranks"
            )
