"""Runs an op along a dim that is split, by passing the edges of shards in place of gathering it.

`propagate` asks `choice.py` wherever an op's rule would gather such a dim. An op that only moves
elements becomes one `dist.halo` (`shifts.py`). A convolution, a pooling or a resampling runs on each
rank's window (`windows.py`), whose size `geometry.py` works out. All emit through `builder.py`.
"""
