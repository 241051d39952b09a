"""`distribute`: a sharded model inside the user's own training loop.

`distribution.py` sets such a model up, and `placement.py` shards it before there is any batch to
plan with. `forward.py` then takes the place of its `forward`, and `generation.py` of its
`generate`. `parts.py` follows the calls of its submodules. `python_calls.py` runs a call that has no
trace, and `part_forward.py` the submodules that such a call makes programs of.
"""
