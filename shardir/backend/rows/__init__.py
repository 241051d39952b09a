"""Runs a packed program's row plan on the host. `dialects/row_plan.py` has the words.

`planner` runs the plan's ops in turn, each with the function of its name: those in `sets` find the
rows that are needed, `prefixes` those that are equal, `balancing` deals them to the parts, and
`packing` gives the indices. They work on NumPy's arrays, whose small ops are quicker than torch's.
"""
