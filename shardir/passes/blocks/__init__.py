"""Compiling each kind of layer once. `dialects/blocks/` describes the two forms that serve this.

`ownership` finds each op's block, and `likeness` tells which ops differ only in their block.

- `outline_blocks` makes functions of the runs of ops that repeat.
- `fold_stacks` replaces a run of like blocks by one. `periods` finds the run, and `wiring` the
  values that pass between its blocks. `../unfolding/` undoes that.
"""
