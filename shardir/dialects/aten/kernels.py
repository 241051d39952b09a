"""Facts about how torch's kernels use memory.

The back end relies on them, and the cost model predicts from them.
"""

TAKE_ANY_STRIDES = frozenset(
    {
        *("mm", "bmm", "addmm", "convolution", "convolution_backward"),
        *("sum", "mean", "amax", "amin"),
        *("embedding", "index", "index_select", "gather", "where"),
        *("cat", "stack", "slice_backward", "constant_pad_nd"),
    }
)
"""The ops, besides the pointwise ones, whose operands may have any strides.

Some others silently assume contiguous operands, which the IR does not promise.
"""

ACCUMULATE = frozenset({"addmm", "scatter_add", "index_add"})
"""The ops that add to their first operand. Out of place, they begin by copying it."""
