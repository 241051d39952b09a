"""The generators that one rank's random ops draw from."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

_default_generator_lock = threading.Lock()
"""Simulated ranks share the process, and so its default generators."""


@dataclass
class RandomStreams:
    """The random state of one rank. Every rank must be given the same values.

    With `rng="shard"` an op's numbers are a function of the seed, the step, the op and the shard's
    position. So replicas agree and shards are independent, whatever else each rank has drawn, and a
    checkpoint need keep only `seed` and `step`.
    """

    seed: int = 0
    step: int = 0
    """Counts the calls of `RankProgram.step`."""
    counts: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The `step` at which a run found torch's generator in each state, by the state's digest."""
    is_provisional: bool = False
    """Whether the first draw has yet to complete the seed."""
    exact: torch.Generator | None = None
    """The CPU generator for `rng="exact"`, by default torch's. Simulated ranks need one each."""
    replay: torch.Generator = field(default_factory=torch.Generator)
    """The private generator on which start-up repeats the recorded initializers."""
    microbatch: int = 0
    """The index of the microbatch that is running."""
    site_offset: int = 0
    """What the running call of a block function adds to the sites of its random ops."""
    generators: dict[tuple[object, int], torch.Generator] = field(default_factory=dict)
    """The CUDA generators by key and op. They are kept, since a CUDA graph refers to them.

    A recomputed op has the key of the original, and so its numbers, but a generator of its own.
    """

    def restore(self, seed: int, step: int) -> None:
        """Goes on from a checkpoint, whose seed is final."""
        self.seed = seed
        self.step = step
        self.is_provisional = False
        self.counts.clear()

    def generator(
        self,
        key: object,
        op: int,
        device: torch.device,
        microbatch: int | None = None,
        tile: int = 0,
    ) -> torch.Generator:
        """Returns the generator of one op on one shard, freshly seeded for this step.

        `microbatch` defaults to the running one. An op that runs a kernel several times takes a
        generator for each `tile`.
        """
        if microbatch is None:
            microbatch = self.microbatch
        key = (key, microbatch, tile) if tile else (key, microbatch)
        if device.type != "cuda" or not torch.cuda.is_available():
            return torch.Generator().manual_seed(self.seed_of(key))
        if (key, op) not in self.generators:
            self.generators[key, op] = torch.Generator(device)
        generator = self.generators[key, op]
        if torch.cuda.is_current_stream_capturing():
            return generator  # `seed_all` seeds it before each replay
        return generator.manual_seed(self.seed_of(key))

    def generator_in_block(
        self, key: tuple[Any, ...], op: int, device: torch.device, tile: int = 0
    ) -> torch.Generator:
        """Returns `generator` for an op of a block function. The site is item 1 of the `key`."""
        in_startup, site, *rest = key
        return self.generator((in_startup, site + self.site_offset, *rest), op, device, tile=tile)

    def seed_all(self) -> None:
        """Seeds all CUDA generators for this step, before a CUDA graph is replayed."""
        for (key, _), generator in self.generators.items():
            generator.manual_seed(self.seed_of(key))

    def seed_of(self, key: object) -> int:
        """Returns the 63-bit seed for `key` at this step, which is the same in every process."""
        digest = hashlib.blake2b(repr((self.seed, self.step, key)).encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1


@contextmanager
def as_default_generator(generator: torch.Generator) -> Iterator[None]:
    """Makes kernels that take no generator draw from `generator`, and leaves torch's as it was."""
    replace = _replacing_cpu_default if generator.device.type == "cpu" else _replacing_cuda_default
    with _default_generator_lock, replace(generator):
        yield


@contextmanager
def _replacing_cpu_default(generator: torch.Generator) -> Iterator[None]:
    default = torch.default_generator
    saved = default.get_state()
    default.set_state(generator.get_state())
    try:
        yield
    finally:
        advanced = default.get_state()
        default.set_state(saved)
        generator.set_state(advanced)


@contextmanager
def _replacing_cuda_default(generator: torch.Generator) -> Iterator[None]:
    """Shares the generator's state, since a CUDA graph cannot record a copy of it."""
    default = torch.cuda.default_generators[generator.device.index or 0]
    saved = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(saved)
