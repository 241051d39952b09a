"""`distribute`: a sharded model inside the user's own training loop.

`forward.py` takes the place of the model's `forward`, and finds the program for each call. `invocation.py` runs it as
one node of autograd's graph. What cannot be traced goes to `op_by_op.py`. `placement.py` shards the model before
there is any batch to plan with. Under `local=True`, `local_call.py` stands between a rank's rows and the global batch.
"""
