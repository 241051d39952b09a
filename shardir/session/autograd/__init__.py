"""The bridge to autograd: a compiled call as one node of the loop's graph.

Start at `invocation.py`, which is that node. `expectations.py` guesses its backward pass,
`two_phase_run.py` pauses the program between the two passes, and `read_state.py` notices what the
loop changes meanwhile. `left_out.py` computes later the outputs that a packed call has skipped.
The other files shape the tensors that the loop gets.
"""
