"""Finding the trace that holds for a call, or making one.

Start at `cache.py`. It keeps a `guard.py` for each trace, whose `input_guard.py` binds the symbols.
When no guard holds, `dynamism.py` chooses the symbols, and `source.py` or `forward_source.py` runs
the model's Python. `untraceable.py` remembers the calls for which that fails.
"""
