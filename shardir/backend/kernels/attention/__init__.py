"""Runs attention with fused kernels, whatever its masks are. `masked.py` is the way in.

| The masks are | Attention runs as | See |
| --- | --- | --- |
| none, causal, or one tensor | one launch of a dense kernel | `choice.py` |
| padding, documents, shared prefixes or a window | CUDA's variable-length kernel | `varlen.py` |
| documents or shared prefixes, on the CPU | the CPU's flash kernel on slices | `sliced.py` |
| those, where neither kernel suits | a dense kernel on each visible tile of scores | `tiled.py` |

The dense kernels are in `cuda.py`, `cpu.py` and `blockwise.py`, and their interface in `kernel.py`.
`stretches.py` and `rectangles.py` find what the masks leave visible. From that, `launches.py` works
out the offsets for the variable-length kernel, and `slices.py` the slices. `tiles.py` works out the
tiles.
"""
