"""Choosing a mesh, for `rank_meshes` and for calls that leave `mesh` out.

`search.py` compiles a program for the meshes of `candidates.py`, in the order of their `bounds.py`,
and gives a `ranking.py`. `choice.py` takes its best for a session, on the `hardware.py` at hand.
"""
