"""Keeping tensors in the host's memory while the device does not need them.

- `offload_activations` sends away what the backward pass will need, as `fit-memory` may too.
- `offload_state` does the same for weights, gradients and the optimizer's state.
- `overlap_copies` starts those copies early and awaits them late.

`rerouting` has what the first two share.
"""
