"""The cost model: what an op, a reshard and a whole step take on some hardware.

`compute` times one op, and `communication` one collective. `attention` counts what masks save.

`estimates` predicts a whole step. It gets each stage's own program from `programs`, replays its
allocations in `memory` (with `heap`, `footprints`, `strides` and `gradients`), and its clock in
`timing`.
"""

from shardir.options.cluster import Cluster
from shardir.passes.cost.communication import reshard_seconds
from shardir.passes.cost.compute import op_seconds
from shardir.passes.cost.estimates import Estimate, cluster_of, estimate, room_of

__all__ = [
    "Cluster",
    "Estimate",
    "cluster_of",
    "estimate",
    "op_seconds",
    "reshard_seconds",
    "room_of",
]
