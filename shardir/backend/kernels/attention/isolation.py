"""Keeps a NaN in one packed example from reaching the others.

A kernel that hides a key with a mask still multiplies its value by a weight of zero. The
variable-length kernel never reads such a key, and needs none of this.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardir.backend.kernels.attention.kernel import Operands

_FEATURES = 8
"""The fewest that every kernel takes."""


def isolated(
    forward: Callable[[Operands], tuple[Tensor, Tensor]], x: Operands
) -> tuple[Tensor, Tensor]:
    """Returns `forward(x)`, in which a key that is not finite spoils only the queries that see it."""
    if x.q.is_cpu:  # where it costs no wait to find out that all is well
        out, lse = forward(x)
        if not out.sum().isnan():
            return out, lse
    is_bad = ~(x.k.isfinite().all(-1, keepdim=True) & x.v.isfinite().all(-1, keepdim=True))
    out, lse = forward(x._replace(k=x.k.masked_fill(is_bad, 0), v=x.v.masked_fill(is_bad, 0)))
    q, k = (each.new_zeros(*each.shape[:3], _FEATURES) for each in (x.q, x.k))
    weight_of_bad, _ = forward(x._replace(q=q, k=k, v=k + is_bad))
    return out.masked_fill_(weight_of_bad[..., :1] > 0, torch.nan), lse
