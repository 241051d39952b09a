"""Attention: finding the structure of its masks, and splitting it along the sequence.

- The pass `fold_masks` replaces a mask of all scores by its structure. `mask_terms` reads that from
  a boolean mask, `bias_terms` from an additive one, and `positions` from integer arithmetic.
- The pass `context_parallel` marks each attention op with one of the `methods`, and `mask_inputs`
  keeps the inputs of its masks whole.
- The pass `expand_attention` emits the marked method. `ring` has the longest one, and `copies`
  moves the operands.
"""
