"""Running a region whose rows are independent in tiles, so that its large intermediates never exist whole.

`rows` asks an op's rule where its tensors have the rows. `regions` follows them from a product that widens. `loops`
groups a region's ops into loops, and `outline` moves each loop into a function.
"""
