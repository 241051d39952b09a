"""Makes one trace serve many batch shapes, and many values of a number.

`history.py` tells which dims and numbers vary, and gives them symbols. `named_dims.py` adds the
dims that `dynamic=` names. `symbolic_trace.py` is the way in: it traces with the symbols, and again
with fewer for as long as `equalities.py` finds one that the model fixes or ties to another.
`overrides.py` keeps some of torch's functions from fixing a symbol. `exporting.py` does all this
once, for `export`.
"""
