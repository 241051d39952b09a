"""Meeting a memory limit by tiles and recomputation, at the least predicted time.

Start at the pass, in `fit_memory.py`. `lives.py` is a quick model of one stage's memory.
`frontier.py` uses it to put the ways to save memory, called moves, in order of price. `fitting.py`
finds how many of the moves it takes, and checks a few guesses against the real cost model.
"""
