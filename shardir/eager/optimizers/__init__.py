"""Running an optimizer's own `step` on a sharded model.

Start with `updater.py`, which joins every such step through torch's hooks. While the step lasts,
each parameter is only the part that this rank updates (`update_parts.py`). SGD, Adam and AdamW are
then replaced by the fused kernels (`fused.py`), and any other optimizer's code runs on the live
tensors. The kernels of low-bit optimizers (`low_bit.py`) run on whole blocks of the shards
(`blocks.py`).

`left_out.py` refuses a step that would silently find no gradients, and `weak_hooks.py` lets other
objects watch the steps.
"""
