"""Undoing `fold-stacks`: writing out the loops in which one layer stands for many.

`schedule` gives the order of the ops, and `unrolling` makes their copies. `unfold_stacks` is the
pass. For the back end, `loop_calls` turns the loops into calls instead.
"""
