"""Live tensors: what a model's parameters, buffers and optimizer state become once they are sharded.

`tensor.py` is the `torch.Tensor` that users hold. It is a `Ref`, which is a view of a `Storage`, which holds `Shards`.
`dispatch.py` runs one op on refs, in the cheapest way that can: `alike.py`, `pointwise.py`, `programs.py` or
`gathered.py`. Two kinds of work are put off until the value is needed: `unreduced.py` and `shared_out.py`.
"""
