"""Runs one rank's side of each collective, over the `interface.py` that the runtime implements."""
