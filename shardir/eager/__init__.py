"""Eager PyTorch on a sharded model: live tensors, and the optimizers that run on them.

- `live/`: the tensor subclass that runs any op on shards. Start here.
- `state/`: ties a model's and an optimizer's tensors to the state that programs use.
- `optimizers/`: runs an optimizer's own `step()` on those tensors.
"""
