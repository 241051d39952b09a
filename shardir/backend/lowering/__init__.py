"""Turns each op of a rank's program into torch.fx nodes.

An `Emitter` goes through a function's ops, and calls the function that `@lowering` has registered
for each. `aten.py` serves any ATen op from its schema, and most other files serve one family of
ops. `functions.py` emits whole functions, and `graphs.py` makes Python code of the result.
"""
