"""Running an optimizer's own `step` on a sharded model.

`updater.py` joins every such step through torch's hooks. While it lasts, each parameter is only the part that this
rank updates (`parts.py`). SGD, Adam and AdamW are then replaced by the fused kernels (`fused.py`), and any other
optimizer's code runs on the live tensors.
"""
