"""How torch's kernels use memory. The back end relies on it, and the cost model predicts from it."""

TAKE_ANY_STRIDES = frozenset(
    {"mm", "bmm", "addmm", "cat", "stack", "sum", "mean", "amax", "amin", "embedding", "index", "index_select"}
    | {"gather", "where", "slice_backward", "constant_pad_nd", "convolution", "convolution_backward"}
)
"""With the pointwise ops. Some others silently assume contiguous operands, which the IR does not promise."""

ACCUMULATE = frozenset({"addmm", "scatter_add", "index_add"})
"""Out of place, these begin by copying their first operand."""
