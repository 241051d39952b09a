"""Live tensors: what a model's parameters, buffers and optimizer state become once they are sharded.

`tensor.py` is the `torch.Tensor` that users hold. It is a `Ref`, which is a view of a `Storage`, which holds `Shards`.
`dispatch.py` runs one op on refs, in the cheapest of three ways: `pointwise.py`, `programs.py` or `gathered.py`.
"""
