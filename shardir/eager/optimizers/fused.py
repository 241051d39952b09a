"""One step of torch's own SGD, Adam or AdamW, by the fused kernels on each rank's shards."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from shardir.backend.kernels import optimizers
from shardir.dialects.optim import SgdOp
from shardir.frontend.training.optimizers import Group
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.shards import Shards


def fused_update(
    group: Group,
    parts: Mapping[str, Shards],
    gradients: Mapping[str, Shards],
    state: ShardedState,
    scaler: Any,
) -> None:
    """Updates the group's parameters that have a gradient.

    `scaler` has what `GradScaler` gave the optimizer.
    """
    names = [name for name in group.parameters if name in gradients]
    flags = ("maximize", "nesterov") if group.op is SgdOp else ("maximize", "decoupled")
    kernel: Any = optimizers.sgd if group.op is SgdOp else optimizers.adam
    options = group.hyperparameters | {flag: flag in group.flags for flag in flags} | scaler
    for rank, shards in state.shards.items():
        by_dtype: defaultdict[torch.dtype, list[list[torch.Tensor]]] = defaultdict(list)
        for name in names:
            if name in shards:
                slots = (shards[f"{name}.{slot}"] for slot in group.slots)
                row = [gradients[name].tensors[rank], parts[name].tensors[rank], *slots]
                by_dtype[parts[name].dtype].append(row)
        for rows in by_dtype.values():
            kernel(*zip(*rows, strict=True), **options)
