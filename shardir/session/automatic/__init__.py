"""Distributing the models of a script that never asks for it.

`takeover.py` sees each outermost call of a module, and distributes those that `choice.py` picks.
`trained.py` knows which parameters the optimizers hold.
"""
