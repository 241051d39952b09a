"""Undoing `fold-stacks`: writing out the loops in which one layer stands for many.

`schedule` gives the order of the ops, and `unrolling` makes their copies. `unfold_stacks` is the
pass, and `declare_twins` completes a stack that stays.
For the back end and the cost model, `loop_calls` turns the loops into calls.
"""
