"""Undoing `fold-stacks`: writing out the loops in which one layer stands for many.

`places` decides when each op runs, and `unrolling` makes the copies in one function. `stacks` does
that for a module, as the pass `unfold_stacks` needs, and `declare_twins` completes a stack that
stays. For the back end and the cost model, `loop_calls` turns the loops into calls.
"""
