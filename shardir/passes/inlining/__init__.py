"""The pass `inline`, which flattens calls (`calls.py`) and branches (`branches.py`)."""
