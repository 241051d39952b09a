"""Random programs around the step, each run in eager PyTorch and on a mesh.

A seed draws a `Setup`, and then a list of actions on the `Scene` that is built from it. `python -m tests.random_loops
FIRST LAST` runs some seeds, in one process or as a rank of several, and prints the program of each that fails.
"""
