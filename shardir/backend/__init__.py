"""Turns one rank's IR into torch.fx graphs, and runs them.

`compile.py` is the way in. `lowering/` emits the nodes for each op, and those nodes call torch's
kernels, ours in `kernels/`, and the transfers in `collectives/`. `targets/` hands a graph on to
inductor or to CUDA graphs, and `debugging/` makes variants of it for the profiler and for anomaly
detection. `rows/` runs the part of a packed program that stays on the host.
"""
