"""Fused attention. `choice.py` picks the kernel for a device, and `masked.py` the way to apply a mask."""
