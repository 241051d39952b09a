"""Turns ATen calls, from a trace or from a file of torch-mlir's, into ops of the `aten` dialect.

`importer.py` decides what becomes of each call. ATen has many spellings for one computation, and
the rewrites reduce them to a few core ops, which `core.py` builds. They are registered in
`rewrites.py`, and go by family: `views.py`, `arithmetic.py`, `random_ops.py`, `indexing.py`,
`attention.py` and `prims.py`.
"""
