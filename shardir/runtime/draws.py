"""Tying a program's random numbers to torch's generator, so that restoring it repeats them.

Under `rng="shard"` the numbers follow from a seed and a count that all ranks share, whatever their
own generators hold. Each run also moves torch's generator on, as eager PyTorch would, and notes the
count that it had for the generator's state. A run that finds a state for the second time takes that
count again.
"""

import hashlib
from collections.abc import Generator, Sequence
from contextlib import contextmanager

import torch

from shardir.backend.random_streams import RandomStreams
from shardir.comm.world import World

MAX_REMEMBERED = 1 << 16
"""How many states of the generator keep their count. The least recently used one goes first."""

_ADVICE = "seed or restore torch's generator on every rank, or on none"


def generator_of(device: torch.device) -> torch.Generator:
    """Returns the generator that eager PyTorch draws from on a device."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


@contextmanager
def drawing(streams: Sequence[RandomStreams], world: World) -> Generator[None]:
    """Chooses the count for the run in the block, and then moves the generator on. Collective."""
    state = _digest(generator_of(world.device))
    if streams[0].is_provisional:
        _mix_in(world.all_gather_object(state)[0], streams)
    counts = streams[0].counts
    unused = streams[0].step
    count = counts.get(state, unused)
    world.expect_equal("the choice of random numbers", count, _ADVICE)
    _set_count(streams, count)
    try:
        yield
    except BaseException:
        _set_count(streams, unused)
        raise
    _set_count(streams, max(unused, count + 1))
    torch.empty(1, device=world.device).uniform_()
    counts[state] = count
    counts.move_to_end(state)
    if len(counts) > MAX_REMEMBERED:
        counts.popitem(last=False)


def _digest(generator: torch.Generator) -> int:
    state = generator.get_state().numpy().tobytes()
    return int.from_bytes(hashlib.blake2b(state, digest_size=7).digest())


def _mix_in(state: int, streams: Sequence[RandomStreams]) -> None:
    """Makes the seed final, by mixing in the generator's state at the first draw.

    Models that were distributed one after the other start with the same seed, and this tells them
    apart.
    """
    for own in streams:
        own.seed ^= state
        own.is_provisional = False


def _set_count(streams: Sequence[RandomStreams], count: int) -> None:
    for own in streams:
        own.step = count
