"""The roles of mesh axes.

An option names the role that it needs, and `dialects/dist/axes.py` gives each axis its roles.
"""

from enum import Enum, auto


class AxisRole(Enum):
    """What the compiler does with an axis. Passes ask for a role, and never for a name."""

    DATA = auto()
    """Splits the examples of the batch, which are dim 0 of the inputs."""
    CONTEXT = auto()
    """Splits the sequence, which is dim 1 of the inputs."""
    MICROBATCH = auto()
    """Splits a rank's examples into microbatches.

    These run one after another, so the axis holds no processes.
    """
    ZERO = auto()
    """ZeRO shards optimizer state, gradients and parameters over it."""
    EXPERT = auto()
    """Splits stacked expert weights, and tokens travel along it to their experts."""
    TENSOR = auto()
    """Plan styles split weights over it, and sequence parallelism the activations between them."""
    PIPELINE = auto()
    """Holds the pipeline stages."""
