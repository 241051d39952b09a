"""Sharding rules as data, and the layouts that follow from a rule on a mesh.

`rule.py` defines a rule, `einsum.py` reads the notation for one, and `assignment.py` applies one to
a mesh. `op.py` has the base class of the ops that have a rule.
"""
