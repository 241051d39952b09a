"""Live tensors: a model's parameters, buffers and optimizer state once they are sharded.

Start with `tensor.py`, the `torch.Tensor` that users hold. It stands for a `Ref`, which is a view
of a `Storage` (`storage.py`), which holds `Shards`.

`dispatch.py` runs one op on refs (`op_call.py`) in the cheapest way that can:

- `alike.py`: one kernel call a rank, if all operands are split alike.
- `pointwise.py`: the same, after resharding the operands.
- `op_programs.py`: a compiled program for the op, kept in `recent.py`.
- `gathered.py`: torch's kernel on whole tensors, which runs any op.

Two kinds of work are put off until their value is needed: the reduction of gradients
(`unreduced.py`, by way of `bulk.py`) and an optimizer's matrix products (`shared_out.py`).

A tensor that becomes live keeps what is attached to it (`interop/private/swapping.py`), and those
that shared its memory follow it (`origins.py`, `aliases.py`). `assigned.py` serves `.data`,
`loans.py` serves `data_ptr()`, and `operands.py` checks that the ranks use the same ordinary
values.
"""
