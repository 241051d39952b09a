"""Running one compiled program: its graphs on this process's ranks, and its sharded state.

Start with `start.py`, which makes an `Executable` (`executable.py`) and fills a `ShardedState`
(`sharded_state.py`) from the caller's tensors (`weight_source.py`). `room.py` serves a later
program that takes over the state of earlier ones.

A run checks its batch against `signature.py`, reads its scalars from `hyperparameters.py`, and
passes sharded values as `Shards` (`shards.py`). `draws.py` and `anomalies.py` wrap it so that
torch's generator and anomaly mode work as in eager PyTorch.
`row_arguments.py` gives each rank its share of the indices that a packed program takes.
"""
