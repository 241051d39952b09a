"""Pipeline parallelism and gradient accumulation, in two passes.

`stages` puts each op on a stage: `cuts` chooses where stages begin, `placement` gives every op and
state its stage, and `slices` writes that into the types.

`pipeline` builds the loop over microbatches, and its docstring lists its steps. The orders in which
ranks may run their calls are in `schedules`, and `deadlock` checks a finished program.
"""
