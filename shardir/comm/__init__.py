"""The ranks of a run, how they exchange data, and how they keep in step.

Start at `world.py`. Its `World` is all that the rest of shardir knows of ranks. There are two:
`job/` has one rank in each process, and `simulation/` all ranks in one. A job rests on these:

- `groups.py` and `transports/`: the collectives of one process group.
- `connections/`: all the groups of a process, and the channels that work when those are stuck.
- `in_step/`: the meetings that turn one rank's failure or detour into an error on every rank.

Callers also use `agreement.py`, for work that must succeed on all ranks or on none, `op_order.py`,
to compare the ranks' programs, and `interrupts.py`, to hold signals back during an update.
"""
