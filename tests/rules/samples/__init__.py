"""Calls on which the oracle tests each rule. Sizes 3, 5 and 6 give empty, uneven and factored shards."""

from tests.rules.samples import (
    assertions,
    attention,
    experts,
    indexing,
    layers,
    movement,
    packing,
    pointwise,
    quantized,
    reductions,
)
from tests.rules.samples.base import SAMPLES

__all__ = [
    "SAMPLES",
    "assertions",
    "attention",
    "experts",
    "indexing",
    "layers",
    "movement",
    "packing",
    "pointwise",
    "quantized",
    "reductions",
]
