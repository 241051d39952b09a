"""Skipping the rows of a batch that cannot change the result. The pass is in `skip_rows`.

A *row* is one position of one example. The analyses, in the order in which they run:

- `batch_values` finds the small values that the host can compute from the batch alone.
- `lines` follows a dim through one op, by its rule.
- `marks` finds where each tensor has its examples and its positions.
- `op_axes` tells from those whether an op works row by row, example by example, or on everything.
- `visibility` reads from masks which keys a query can see, and `attentions` has that for each
  fused attention. `facts` holds all of the above.
- `supports` finds the rows outside which a value is zero, and `needs` those that the result
  depends on. Both speak in the symbolic sets of `row_sets`, and the `regions` built from those.
  `host_supports` and `picks` give the sets that start from a mask and from indices.
- `equal_rows` finds the values that are equal wherever two examples have the same prefix.
- `sites` gives each op the space of rows that it will run on.

Then the rewrite:

- `deferring` first takes out the logits of a call, if it may.
- `parts` decides whether examples may move between the ranks.
- `plan_builder` writes the row plan, which computes those sets for a batch, into a `host_function`.
- `frames` and `moves` take a value from one space to another.
- `packer` retypes each op for its space, and `packed_attention` gives attention its masks there.
- `explaining` says what keeps the other rows.
"""
