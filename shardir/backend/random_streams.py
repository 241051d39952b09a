"""The random state of one rank."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

_default_generator_lock = threading.Lock()
"""Simulated ranks share the process, and so its default generators."""


@dataclass
class RandomStreams:
    """All that random ops draw from. Every rank must be given the same values; a checkpoint keeps the first two.

    With `rng="shard"` an op's numbers are a function of the seed, the step, the op and the shard's position,
    so replicas agree and shards are independent, whatever else each rank has drawn.
    """

    seed: int = 0
    step: int = 0
    """Counts the calls of `RankProgram.step`."""
    counts: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The `step` at which a run has found torch's generator in each state, by the state's digest."""
    is_provisional: bool = False
    """Whether the first draw has yet to complete the seed."""
    exact: torch.Generator | None = None
    """With `rng="exact"`: the CPU generator to draw from, by default torch's own. Simulated ranks need a copy each."""
    replay: torch.Generator = field(default_factory=torch.Generator)
    """The private generator on which start-up repeats the recorded initializers."""
    microbatch: int = 0
    """The one that is running."""
    generators: dict[tuple[object, int], torch.Generator] = field(default_factory=dict)
    """Those that CUDA graphs draw from, by key and op. A recomputed op shares only the key with the first."""

    def restore(self, seed: int, step: int) -> None:
        """Goes on from a checkpoint, whose seed is final."""
        self.seed = seed
        self.step = step
        self.is_provisional = False
        self.counts.clear()

    def generator(
        self, key: object, op: int, device: torch.device, microbatch: int | None = None, tile: int = 0
    ) -> torch.Generator:
        """The generator of one op on one shard, seeded for this step and a microbatch, by default the running one.

        An op that runs a kernel several times takes one for each `tile`.
        """
        key = (key, self.microbatch if microbatch is None else microbatch, *([tile] if tile else []))
        if device.type != "cuda" or not torch.cuda.is_available():
            return torch.Generator().manual_seed(self.seed_of(key))
        if (key, op) not in self.generators:
            self.generators[key, op] = torch.Generator(device)
        generator = self.generators[key, op]
        return generator if torch.cuda.is_current_stream_capturing() else generator.manual_seed(self.seed_of(key))

    def seed_all(self) -> None:
        """Before a CUDA graph runs."""
        for (key, _), generator in self.generators.items():
            generator.manual_seed(self.seed_of(key))

    def seed_of(self, key: object) -> int:
        digest = hashlib.blake2b(repr((self.seed, self.step, key)).encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1


@contextmanager
def as_default_generator(generator: torch.Generator) -> Iterator[None]:
    """Makes kernels that take no generator draw from `generator`, and leaves torch's own as it was."""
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
    """Shares the state in place of copying it, which is the one way that a CUDA graph can record."""
    default = torch.cuda.default_generators[generator.device.index or 0]
    saved = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(saved)
