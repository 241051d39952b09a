"""Running a call op by op, when it cannot be traced.

Start at `op_by_op.py`. `fallback.py` holds what one model's calls share. `low_precision.py` and
`mixed_dtypes.py` apply `precision=`, and `generators.py` gives the ranks the same random numbers.
`needs_program.py` and `uncompiled.py` refuse the options that only a program can honour.
"""
