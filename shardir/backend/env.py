"""What a rank's graph runs against."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from shardir.backend.random_streams import RandomStreams
from shardir.dialects.dist.layout import Layout
from shardir.interop.private.sdpa_backends import Backends


@dataclass
class Env:
    """One rank's device, state and links. Programs for several batch shapes may share it."""

    device: torch.device
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    """This rank's shards, contiguous, by state name. Start-up fills it, and a step updates the tensors in place."""
    given: Callable[[str, Layout], torch.Tensor] | None = None
    """This rank's shard of a tensor that the caller supplies. It is copied before anything keeps or changes it."""
    comm: Any = None
    """What the lowerings of the collectives call."""
    rng: RandomStreams = field(default_factory=RandomStreams)
    changing: Collection[str] = ()
    """The constants that the loop has changed, from which nothing may be computed ahead of time."""
    sdpa_backends: Backends = ()
    """The CUDA kernels that torch allowed attention when the running step began."""
    has_written: bool = False
    """A graph sets this just before it first writes a state, which shows whether a failed step has done harm."""
