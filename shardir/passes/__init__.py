"""The passes, one a file, and what runs them. Nothing here imports torch.

Start at `order.py`, which lists the passes in the order in which they run. Each folder has the
passes of one phase. Of the files beside them:

- `pipeline.py` is the type of that list, and `finishing.py` picks the part that a lowered program
  still needs. `driver.py` runs passes, and `manager.py` offers that to users.
- `registry.py` has the passes by name, and `spec.py` parses the text that names them.
- `auto_parallel.py`, `canonicalize.py`, `dead_code.py` and `verify_sharding.py` are passes.
- `dataflow.py`, `outlining.py` and `remarks.py` serve the passes of several folders.
"""
