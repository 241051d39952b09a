"""The `dist` dialect: meshes, layouts, state, reshards and collectives.

Start at `layout.py`, which builds on `mesh.py` and `dims.py`. `types.py` makes a layout part of a
tensor's type, and `notation.py` parses one. `reshard.py` has the op that changes a layout, and
`collectives.py` the ops that it lowers to.
"""
