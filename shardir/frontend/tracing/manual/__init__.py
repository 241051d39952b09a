"""Traces `shardir.constrain`, `shardir.manual` and the collectives of a manual region.

A region's function sees one rank's shapes. Each traced value knows the manual axes along which it
differs between ranks. Only two ops change that (`markers.py`): `unstack` gives each rank its own
item of a leading dim, and `stack` undoes it. Entering a region, leaving it (`regions.py`) and every
collective (`collectives.py`) are those two with ordinary ops, so autograd differentiates them all.
`gradients.py` sums the gradient of a value that ranks share, where they have used it differently.

`frontend/importer/manual.py` then gives each such value its leading dims back, which makes the
region a part of the one-device program.
"""
