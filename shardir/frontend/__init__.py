"""Turns models and torch-dialect files into the IR.

`export.py` is the way in for a model, which takes two stages:

1. `traced_step.py` traces it. `tracing/` records its ops on a tape, `guards/` notes the Python
   state that it depends on, and `dynamic/` repeats the trace with symbols for what varies.
   `outside_tensors.py` handles the tensors that it reads from elsewhere, such as a teacher's.
2. `step_function.py` builds `@step` from that trace. `importer/` turns the tape's calls into ops,
   `training/` adds the optimizer's update and `@startup`, and `inputs.py` lays out the batch.

A session runs the second stage only for a trace whose digest is new. `torch_dialect/` reads files
of torch-mlir, and `one_op.py` makes a program of one op on live tensors. `options.py` checks the
user's options, and `custom_rules.py` keeps the sharding rules of their custom ops.
"""
