"""The passes, one a file, and what runs them. Nothing here imports torch.

Start at `order.py`, which lists the passes in the order in which they run. Each folder has the
passes of one phase. Of the files beside them:

- `pipeline.py` is the type of that list, and `finishing.py` picks the part that a lowered program
  still needs. `driver.py` runs passes, and `manager.py` offers that to users.
- `checking.py` verifies after a pass whose `snapshot.py` shows a change, and `reproducer.py` keeps
  the input of one that fails.
- `registry.py` has the built-in passes by name, `known.py` adds installed packages', and `spec.py`
  parses the text that names them. `adding.py` adds a user's to a program's compile.
- `added_passes.py`, `auto_parallel.py`, `canonicalize.py`, `dead_code.py`, `from_xdsl.py` and
  `verify_sharding.py` are passes.
- `dataflow.py`, `outlining.py` and `remarks.py` serve the passes of several folders.
"""
