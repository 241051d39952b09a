"""Runs a model on tensors without data, and records the ATen calls of its forward and backward
pass.

`tracer.py` is the way in. It takes a `Job` and gives a `Trace` (both in `trace.py`), whose values
lead back through a tape of functional calls (`tape.py`). The importer then turns those into IR.

The recorder is a chain of classes, each of which adds one thing:

- `builder.py` appends calls to the tape. `shapes.py` and `fitting.py` infer their results.
- `recorder.py` takes each op from torch's dispatcher. `traced_storage.py` follows views,
  `random_order.py` the draws, and `devices.py` the device that a tensor reports.
- `mutation.py` turns writes into functional calls.
- `precision.py` rounds for `precision=`. `lazy.py` records initializers for `lazy_init`, and
  `unread.py` serves those that read files.

The tracer's other parts find the model's tensors (`model_tensors.py`), its loss (`losses.py`), the
outputs of a call in the user's own loop (`calls.py`), and each op's module and line (`sources.py`).
`attention.py`, `recurrence.py`, `tiled_heads.py`, `gradients.py` and `raw_memory.py` each handle
one thing that a model may do, as do `branches.py`, `masked_writes.py` and `one_hot.py`.
`assertions.py` keeps its checks, which `raising.py` recognizes. `variables.py` and `readings.py` serve
traces with symbols, and `digest.py` tells whether two traces can share a program.
"""
