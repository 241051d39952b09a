"""Live tensors: what a model's parameters, buffers and optimizer state become once they are sharded.

`tensor.py` is the `torch.Tensor` that users hold. It is a `Ref`, which is a view of a `Storage`, which holds `Shards`.
`dispatch.py` runs one op on refs, in the cheapest way that can: `alike.py`, `pointwise.py`, `programs.py` or
`gathered.py`. Two kinds of work are put off until the value is needed: `unreduced.py` and `shared_out.py`.

A tensor that becomes live keeps what is attached to it (`interop/private/swapping.py`), and those that shared its
memory follow it (`origins.py`, `aliases.py`). `assigned.py` serves `.data`, `loans.py` serves `data_ptr()`, and
`operands.py` proves that the ranks use the same ordinary values.
"""
