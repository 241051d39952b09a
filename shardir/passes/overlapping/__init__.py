"""Hiding communication behind computation.

Start at the pass, in `overlap.py`. It sends a function's list of ops through these stages, and then
edits the IR to match:

- `early.py` moves collectives up.
- `prefetch.py` starts the gathers of state ahead.
- `late.py` fills buckets, and waits for each as late as it can.

`buckets.py` has what they work with, and `compression.py` finds the casts that move with a
collective. `exchanges.py` stands apart: it reorders the ops around an exchange of tokens, in place.
"""
