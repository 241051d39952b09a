"""Running a model's Python as compiled programs, on all ranks alike.

    start the state ─▶ Session.run(request) ─▶ trace ─▶ compile ─▶ execute

`starting.py` makes the sharded state, and a `Session` (`session.py`) keeps it. Every call of a
step or of a model is a `Request` to `Session.run`, which has the ranks agree on it. A
`ModelSession` (`model_session.py`) also follows a model: it takes a call's trace from `traces/`,
and that trace's program from `program_cache.py`, which compiles through `compiler.py`.
For a batch with rows to skip, `packing/` runs the program's packed form in its place.

Two kinds of caller make requests. `steps/` serves `shardir.Step`, whose program holds the loss,
the backward pass and the update. `own_loop/` serves `distribute` and `generate`, where a call is a
node of the loop's autograd graph (`autograd/`), or runs op by op if it has no trace (`fallback/`),
around the programs of its submodules (`breaks/`).
"""
