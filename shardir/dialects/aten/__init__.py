"""The `aten` dialect: ATen ops with their sharding rules, one file a family.

`op.py` has `@define`, which gives ops a rule. An op may also have a local lowering (`local.py`),
where one rank needs other arguments than the whole op, and an expansion into simpler ops
(`formulas.py`). docs/rules.md explains the notation.
"""

from importlib import import_module

from xdsl.ir import Dialect

from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import OPS

FAMILIES = (
    "pointwise",
    "matmul",
    "views",
    "slices",
    "movement",
    "fills",
    "reductions",
    "statistics",
    "scans",
    "softmax",
    "attention",
    "embedding",
    "indexing",
    "scatters",
    "losses",
    "norms",
    "batch_norm",
    "convolution",
    "recurrence",
    "spatial",
    "linalg",
    "experts",
    "packing",
    "quantized",
    "assertions",
)
"""The files that define ops when they are imported, in the order of docs/ops.md."""

for _module in (*FAMILIES, "attention_shards"):
    import_module(f"{__name__}.{_module}")

Aten = Dialect("aten", [*OPS.values(), MapOp])
