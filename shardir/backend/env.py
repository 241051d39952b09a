"""The run-time environment of a rank's graphs."""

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
    """This rank's contiguous shards by name. Start-up makes them, and steps update them."""
    given: Callable[[str, Layout], torch.Tensor] | None = None
    """Returns this rank's shard of a first value that the caller supplies. Start-up copies it."""
    comm: Any = None
    """The rank's `Comm`, through which collectives go. None for a program that has none."""
    rng: RandomStreams = field(default_factory=RandomStreams)
    changing: Collection[str] = ()
    """The constants that the loop has changed, from which nothing may be computed ahead of time."""
    sdpa_backends: Backends = ()
    """The CUDA kernels that torch allowed attention when the running step began."""
    has_written: bool = False
    """Set just before a graph first writes a state. It shows whether a failed step did harm."""
