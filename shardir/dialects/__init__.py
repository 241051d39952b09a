"""The IR: the `dist`, `aten` and `optim` dialects. Nothing here imports torch.

`dist/` has meshes, layouts, state and communication, `aten/` the ops that compute, and `optim.py`
the optimizers' updates. `rules/` defines the sharding rules of those ops, `sizes/` the symbolic
sizes, and `text/` reads and writes programs. The files beside this one serve all three dialects.
"""
