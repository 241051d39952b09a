"""Giving all ranks the same random numbers, for Python that runs on each of them."""

import hashlib
import pickle
import random
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardir.comm.world import World


@contextmanager
def rank_0s_generators(world: World, keep: bool) -> Generator[None]:
    """Gives this rank the generators of rank 0 for the block, and with `keep` for good. Collective.

    They are those of Python, NumPy and torch.
    """
    own = None
    if not world.all_alike("a comparison of generators", lambda: digest_of_generators(world)):
        digests = world.all_gather_object(digest_of_generators(world))
        own = None if keep or digests[0] == digests[world.ranks[0]] else _states(world.device)
        take_rank_0s_generators(world)
    try:
        yield
    finally:
        if own:
            _restore(own, world.device)


def take_rank_0s_generators(world: World) -> None:
    """Gives this rank the generators of rank 0 for good. Collective."""
    if not world.runs_all_ranks:
        own = _states(world.device) if 0 in world.ranks else None
        _restore(world.all_gather_object(own)[0], world.device)


def digest_of_generators(world: World) -> bytes:
    """Returns bytes that are equal on ranks whose generators are in the same state."""
    if world.runs_all_ranks:
        return b""
    return hashlib.blake2b(pickle.dumps(_states(world.device))).digest()


def _states(device: torch.device) -> list[Any]:
    """Returns the states of Python's and NumPy's generators, and then torch's as bytes."""
    of_torch = [torch.get_rng_state()]
    if device.type == "cuda":
        of_torch.append(torch.cuda.get_rng_state(device))
    as_bytes = [state.numpy().tobytes() for state in of_torch]
    return [random.getstate(), np.random.get_state(), *as_bytes]


def _restore(states: Any, device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    cpu, *gpu = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in states[2:])
    torch.set_rng_state(cpu)
    for state in gpu:
        torch.cuda.set_rng_state(state, device)
