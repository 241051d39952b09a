"""Keeping the processes of a job in step, so that a mistake on one rank is an error and not a hang.

A *block* is the body of a `with world.in_step(...)`. A *call* is an outermost block, such as a step
or a save. A *meeting* is one round of the control channel, in which each rank posts its *status*.

Start at `lockstep.py`, which decides when the ranks meet, and what a rank does when it fails.
`blocks.py` holds what it knows of each block. `meetings.py` holds one meeting, and `status.py`
compares the statuses. Two things travel in a status: a summary of the `ledger.py`, which holds
`checksums.py` of values that the ranks must share, and the `signals.py` that await their handlers.
"""
