"""The Python state that a trace depends on, and the changes that it makes to that state.

A trace stands for the model's Python only while everything that it read is the same. `watch.py` notes which code
runs during a trace, which gives a `Scope`: the names that the code can read. A `Snapshot` walks from the model along
those names, and its key says whether two moments are alike. `effects.py` repeats at each step what the trace wrote.

The walk knows the kinds of object that it can compare in full. Anything else, such as a clock or an object written in
C, is a `Gap`, and a trace with a gap serves only one step.
"""
