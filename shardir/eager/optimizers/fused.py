"""One step of torch's own SGD, Adam or AdamW, by the fused kernels on each rank's shards."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from shardir.backend.kernels import optimizers
from shardir.dialects.dist.layout import Layout
from shardir.dialects.optim import SgdOp
from shardir.eager.state.bindings import Bindings
from shardir.frontend.training.optimizers import Group
from shardir.interop.host_tensor import HostTensor, on_device
from shardir.runtime.shards import ByRank, Shards


def fused_update(
    group: Group,
    parts: Mapping[str, Shards],
    gradients: Mapping[str, Shards],
    bindings: Bindings,
    scaler: Any,
) -> None:
    """Updates the group's parameters that have a gradient.

    `scaler` has what `GradScaler` gave the optimizer.
    """
    names = [name for name in group.parameters if name in gradients]
    flags = ("maximize", "nesterov") if group.op is SgdOp else ("maximize", "decoupled")
    kernel: Any = optimizers.sgd if group.op is SgdOp else optimizers.adam
    options = group.hyperparameters | {flag: flag in group.flags for flag in flags} | scaler

    def slots(name: str) -> list[ByRank]:
        return [bindings.tensors_of(f"{name}.{slot}") for slot in group.slots]

    def stage(name: str) -> Layout | None:
        return parts[name].layout if parts[name].layout.at else None

    rows = [
        (stage(name), [gradients[name].tensors, parts[name].tensors, *slots(name)])
        for name in names
    ]
    bindings.world.for_each(partial(_update, kernel, rows, options))


def _update(
    kernel: Any, rows: Sequence[tuple[Layout | None, Sequence[ByRank]]], options: Any, rank: int
) -> None:
    """Each row has a parameter's layout if one stage holds it, its gradient, itself and its slots.

    What rests on the host is updated one parameter at a time.
    """
    by_dtype: defaultdict[torch.dtype, list[list[torch.Tensor]]] = defaultdict(list)
    for layout, row in rows:
        if layout is None or layout.holds(layout.mesh.coords(rank)):
            gradient, *states = (tensors[rank] for tensors in row)
            if any(isinstance(tensor, HostTensor) for tensor in (gradient, *states)):
                kernel([on_device(gradient)], *([state] for state in states), **options)
            else:
                by_dtype[states[0].dtype].append([gradient, *states])
    for own in by_dtype.values():
        kernel(*zip(*own, strict=True), **options)
