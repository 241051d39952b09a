"""All the ranks of a mesh in one process, for plain `python` and for tests.

`simulator.py` is the `World`. `scheduler.py` lets the ranks' threads take turns, and
`simulated_comm.py` has their collectives, which also catch wrong orders and missing waits.
"""
