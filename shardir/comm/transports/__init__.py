"""Collectives between CPU processes that are faster than gloo's own.

Each kind of group subclasses the one before: `NativeGroup` in `../groups.py`, then `gloo.py` over
sockets, then `shared_memory.py` on one node. The last passes its data through `mailboxes.py`, and
its ranks wait for each other through `pipes.py`.
"""
