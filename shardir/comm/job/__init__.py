"""A job of real processes with one rank in each, as `torchrun` starts.

`processes.py` is the `World`. A process may have several, one for each model or step. They share
the connections in `membership.py`, which also ends the job. `launch.py` finds the other processes
and picks the device.
"""
