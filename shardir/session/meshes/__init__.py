"""Choosing a mesh, for `rank_meshes` and for calls that leave `mesh` out.

`search.py` compiles a program for the meshes of `candidates.py`, and gives a `ranking.py`.
`triage.py` orders and skips them by their `bounds.py`. `choice.py` takes the best for a session, on
the `hardware.py` at hand.
"""
