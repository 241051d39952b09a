"""The cost model: what an op, a reshard and a whole step take on some hardware.

`compute` times one op, and `communication` one collective. The planner needs only those two.

`estimates` predicts a whole step. It gets each stage's own program from `programs`, replays its
allocations in `memory` (with `heap`, `footprints` and `strides`), and its clock in `timing`.
"""

from shardir.cluster import Cluster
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
