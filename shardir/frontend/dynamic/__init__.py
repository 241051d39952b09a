"""One trace for many batch shapes, and for many values of a number.

`history.py` tells which dims and numbers vary, and gives them symbols; `named_dims.py` adds those of `dynamic=`.
`symbolic_trace.py` traces with the symbols, until `equalities.py` finds none that the model ties to another.
"""
