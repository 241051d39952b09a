"""The random state of one rank."""

import hashlib
from dataclasses import dataclass, field

import torch


@dataclass
class RandomStreams:
    """All that random ops draw from. Every rank must be given the same values; a checkpoint keeps the first two.

    With `rng="shard"` an op's numbers are a function of the seed, the step, the op and the shard's position,
    so replicas agree and shards are independent, whatever else each rank has drawn.
    """

    seed: int = 0
    step: int = 0
    """Counts the calls of `RankProgram.step`."""
    exact: torch.Generator | None = None
    """With `rng="exact"`: the CPU generator to draw from, by default torch's own. Simulated ranks need a copy each."""
    replay: torch.Generator = field(default_factory=torch.Generator)
    """The private generator on which start-up repeats the recorded initializers."""
    microbatch: int = 0
    """The one that is running."""
    generators: dict[tuple[object, int], torch.Generator] = field(default_factory=dict)
    """Those that CUDA graphs draw from, by key and op. A recomputed op shares only the key with the first."""

    def generator(self, key: object, op: int, device: torch.device) -> torch.Generator:
        """The generator of one op on one shard, seeded for this step and microbatch."""
        key = (key, self.microbatch)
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
