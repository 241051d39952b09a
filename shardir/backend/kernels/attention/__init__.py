"""Runs attention with fused kernels, whatever its masks are. `masked.py` is the way in.

| The masks are | Attention runs as | See |
| --- | --- | --- |
| none, causal, or one tensor | one launch of a dense kernel | `choice.py` |
| padding, documents or a window | launches of CUDA's variable-length kernel | `varlen.py` |
| those, without that kernel | a dense kernel on each visible tile of scores | `tiled.py` |

The dense kernels are in `cuda.py`, `cpu.py` and `blockwise.py`, and their interface in `kernel.py`.
`rectangles.py` and `launches.py` work out the offsets for the variable-length kernel, and
`tiles.py` the tiles.
"""
