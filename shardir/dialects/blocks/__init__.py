"""Repeated blocks, such as a transformer's layers, which a program holds only once.

A block is a numbered child of a module, as `model.layers.7` is. Blocks that are alike differ only
in their names, and `renaming.py` turns the ops of one into those of another. There are two forms:

- `calls.py`: each block is a few calls of shared functions. Programs are exported in this form.
- `stacks.py`: one block stands in the step itself, between markers, for a run of like ones. The
  passes work on this form, since they follow values from the forward pass into the backward.
  `repetition.py` tells which ops stand for several.
"""
