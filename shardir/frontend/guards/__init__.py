"""Decides whether a trace still stands for the model's Python, and repeats what that Python wrote.

A compiled step runs none of the model's Python. So a trace is right only while everything that the
Python read is unchanged: `self.temperature`, a global flag, the list of hooks. A guard checks that
before each step. There is no guard object for each value, as in Dynamo. One walk over the Python
objects gives a tuple of tokens, the key, and the guard holds if the key is the same.

While a trace runs:

1. A `Watch` (`watch.py`, the place to start) follows the code. `follower.py` sees each line just
   before it first runs, and `reads.py` collects the names on it into a `Scope`. Code that
   `trust.py` trusts, such as torch's, is noted by the function and not by the line.
2. A `Walk` goes from the model and the loss along those names. It has three layers: `traversal.py`
   keeps the queue, `code_walk.py` enters modules, classes and functions, and `walk.py` enters data.
   Each mutable object gets a `Holder`, which reads and writes it as a dict.
3. `surroundings.py` undoes what the code wrote, and keeps those writes as `Effects`. It then takes
   a `Snapshot`, which is a finished walk with its key.

Before each step, `quick_check.py` tells whether the last snapshot is still current. If it is not, a
new one is taken. `session/traces/` compares its key with that of each trace, and then applies the
effects of the one that matches, or else traces again.

What the walk cannot compare, such as a clock or an unknown object written in C, is a `Gap`. A trace
with a gap serves one step only. So a missing guard costs time or a refusal, and a new kind of guard
usually closes a gap. Where it goes depends on what is to be guarded:

- An object whose state is in C and can be read, as a NumPy array's is: add a `Holder` to
  `hidden_state.py`, and return it from `holder_of` there. The key, the quick check, undoing and
  effects all follow from its `read` and `write`. This is the usual case.
- An immutable object written in C: add it to `natives.py`, in `PLAIN` if it compares by value, in
  `_PARTS` if it wraps other objects, and else in `_CONSTANT`.
- A container, or an object of which only a part counts: add a case to `Walk._enter`.
- A global setting that no Python object holds: add its getter to `switches.py`.
- A library or a function that is safe to leave unfollowed, or is not: the lists in `trust.py`.
- A read that no name in the bytecode shows, as with `getattr`: add a `note_` method to `Reads`, and
  call it from `Follower`.
- A condition on the batch or on the step's own settings is not Python state. It goes in
  `session/traces/`.

Test it in `tests/test_guards.py`: change the value between two steps, and compare with eager
PyTorch.
"""
