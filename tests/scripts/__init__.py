"""Scripts for `shardir-run`. Each takes a folder, and leaves its files there. Only `resuming.py` names shardir."""
