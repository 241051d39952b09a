"""Giving all ranks the same random numbers, for Python that runs on each of them."""

import hashlib
import pickle
import random
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardir.runtime.distributed.world import World


@contextmanager
def rank_0s_generators(world: World, keep: bool) -> Generator[None]:
    """The generators of Python, NumPy and torch are rank 0's in the block. Collective.

    With `keep`, they stay so afterwards. That suits ranks which all run the same loop on the same data.
    """
    if world.simulated:
        yield
        return
    own = _states(world.device)
    digests = world.all_gather_object(hashlib.blake2b(pickle.dumps(own)).digest())
    differs = digests[0] != digests[world.ranks[0]]
    if len(set(digests)) > 1:
        _restore(world.all_gather_object(own if 0 in world.ranks else None)[0], world.device)
    try:
        yield
    finally:
        if differs and not keep:
            _restore(own, world.device)


def _states(device: torch.device) -> list[Any]:
    ours = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), np.random.get_state(), *(state.numpy().tobytes() for state in ours)]


def _restore(states: Any, device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    cpu, *gpu = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in states[2:])
    torch.set_rng_state(cpu)
    for state in gpu:
        torch.cuda.set_rng_state(state, device)
