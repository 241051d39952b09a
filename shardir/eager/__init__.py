"""Eager PyTorch on a sharded model: live tensors, and the optimizers that run on them."""
