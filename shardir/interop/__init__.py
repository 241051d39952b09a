"""Where shardir meets torch.

- `dtypes.py`, `numbers.py` and `trees.py` turn dtypes, numbers and nested batches into what a
  program can hold.
- `assumptions.py` decides conditions on symbolic sizes during a trace, and records the guards.
- `autocast.py` and `transfers.py` wrap torch's autocast state, and its copies to a GPU.
- `quantized.py` takes a quantized weight apart into plain tensors.
- `private/` has every use of a private name of torch.
"""
