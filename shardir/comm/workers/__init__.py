"""One script that drives real processes, as `shardir-run` and `shardir.start` set up.

The script's process is rank 0, and each other rank is a worker. A worker runs none of the script's
code. It is sent functions of its rank, keeps their results, and joins their collectives.

Start at `workers.py`, the `World`. It rests on these:

- `crew.py` has the functions called, `messenger.py` sends them, and `serving.py` is a worker's loop.
  `failures.py` decides what an error on some ranks means for all.
- `handles.py` stands in for the values that stay on the workers, which `held.py` keeps there.
  `envs.py` does so for the environments of programs.
- `wire.py` turns functions into bytes, and `channel.py` carries those.
- `peers.py` has the process groups, which are those of a job under `torchrun`.
- `spawning.py` starts one node's workers at `entry.py`, `nodes.py` joins several nodes, and `roster.py`
  notices a death and ends them all.
"""
