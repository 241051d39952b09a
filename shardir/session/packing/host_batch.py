"""Brings the tensors that a row plan reads to the host, with one wait for the GPU at most."""

from collections.abc import Sequence

import torch

from shardir.runtime.shards import ShardedTensor
from shardir.session.local.batch import LocalBatch

_ALIGNMENT = 16


def on_host(leaves: Sequence[torch.Tensor], rows: LocalBatch | None) -> list[torch.Tensor]:
    """Returns the global values of some of a batch's tensors, on the CPU.

    Collective if they are sharded, or if each rank has brought its own rows.
    """
    leaves = rows.values_of(leaves) if rows else leaves
    tensors = [x.full_tensor() if isinstance(x, ShardedTensor) else x.detach() for x in leaves]
    away = [index for index, tensor in enumerate(tensors) if not tensor.is_cpu]
    if away:
        pieces = [_as_bytes(tensors[index]) for index in away]
        arrived = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
        for index, data in zip(away, arrived, strict=True):
            like = tensors[index]
            tensors[index] = data.view(like.dtype)[: like.numel()].view(like.shape)
    return tensors


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's bytes, padded so that any dtype can start right after them."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % _ALIGNMENT))
