"""Checkpoints in the format of `torch.distributed.checkpoint`, and weights as safetensors."""
