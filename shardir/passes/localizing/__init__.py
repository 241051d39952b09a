"""Turning the program of all ranks into that of one, whose tensors are plain shards.

The pass is in `localize`. `dense` converts single ops. `loop` unrolls a `dist.schedule` into calls
of the functions that `stage_functions` builds, and `tiles` does both for a `dist.tiles`.
"""
