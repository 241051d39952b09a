"""The options of a compile, and the description of the hardware.

Start at `definitions.py`, where a new option is one field of `Options`. `kinds.py` checks the
values, and `added_passes.py` that of `passes`. `axis_role.py` has the roles of mesh axes that
options need, and `cluster.py` the hardware.
"""
