"""`local=True`: each rank passes its own rows, and the program runs on the global batch.

Start at `batch.py`, which joins the ranks' batches with the help of `padding.py`. That is all that
a step needs. For a distributed model, `call.py` also cuts each rank's rows out of the outputs
(`row_shares.py`), and leads their gradients back (`own_rows.py`). `generation.py` is for prompts.
"""
