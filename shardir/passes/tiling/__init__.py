"""Running a region in tiles of rows, so that its large intermediates never exist whole.

An LM head with its loss is such a region: its logits are wide, but each token's row can be computed
and reduced on its own. The pass is in `tile`. The other files are its steps:

- `rows` asks an op's rule where its tensors have the rows.
- `trimming` moves a slice of the rows out of the way.
- `regions` follows the rows from a product that widens, and so finds a region.
- `lengths` decides how long each tile is.
- `loops` groups a region's ops into loops.
- `outline` moves each loop into a function.
"""
