"""Passes that trade compute or communication for memory, in a training step.

ZeRO is `group-zero`, `master-weights`, `cast-shards` and `keep-unreduced`, on the layouts of
`sharding/zero.py`. Recomputation is `recompute`, on `repeating.py`, which `fit-memory` uses too.
"""
