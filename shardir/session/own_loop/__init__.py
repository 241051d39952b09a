"""`distribute`: a sharded model inside the user's own training loop.

`distribution.py` sets such a model up, and `placement.py` shards it before there is any batch to
plan with. `forward.py` then takes the place of its `forward`, and `generation.py` of its
`generate`. `parts.py` follows the calls of its submodules.
"""
