"""The `aten` dialect: ATen ops with their sharding rules, one file a family."""

from importlib import import_module

from xdsl.ir import Dialect

from shardir.dialects.aten.op import OPS

FAMILIES = (
    *("pointwise", "matmul", "views", "slices", "movement", "fills", "reductions", "statistics", "scans", "softmax"),
    *("attention", "embedding", "indexing", "scatters", "losses", "norms", "batch_norm", "convolution", "spatial"),
    *("linalg", "experts"),
)
"""Importing a family defines its ops."""

for _module in (*FAMILIES, "attention_shards"):
    import_module(f"{__name__}.{_module}")

Aten = Dialect("aten", list(OPS.values()))
