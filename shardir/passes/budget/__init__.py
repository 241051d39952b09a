"""Meeting a memory limit by tiles and recomputation, at the least predicted time.

`lives` is a quick model of one stage's memory, `frontier` orders the ways to save some, and `fitting` finds how many
of them it takes, checking a few guesses against the real cost model.
"""
