"""Copies between the host and a GPU, which make the host wait as little as they can."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardir.interop.host_tensor import on_device

_ALIGNMENT = 16
_sources = WeakTensorKeyDictionary()
"""For each input of a running step that came from the host, the memory that it was sent from."""


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Returns `tensor.to(device)`.

    The caller may overwrite `tensor` at once, though the copy may still be queued.
    """
    if not _is_upload(device, tensor):
        return tensor.to(device)
    return _staged(tensor).to(device, non_blocking=True)


def input_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Returns a step's input, contiguous and on the device.

    Nothing may write to it, since `values_on_host` answers from the memory that it was sent from.
    """
    if not _is_upload(device, tensor):
        return on_device(tensor).to(device).contiguous()
    source = _staged(tensor)
    sent = source.to(device, non_blocking=True)
    _sources[sent] = source
    return sent


def values_on_host(tensor: Tensor) -> Tensor:
    """Returns a tensor's values on the CPU. That waits for the GPU, unless `input_on` has sent them
    from there.
    """
    source = _sources.get(tensor)
    return tensor.cpu() if source is None else source


def copied_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns copies of these tensors on the CPU. It waits for the GPU once at most."""
    copies = [tensor.detach().clone() if tensor.is_cpu else tensor.detach() for tensor in tensors]
    away = [index for index, tensor in enumerate(copies) if not tensor.is_cpu]
    if away:
        pieces = [_as_bytes(copies[index]) for index in away]
        arrived = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
        for index, data in zip(away, arrived, strict=True):
            like = copies[index]
            copies[index] = data.view(like.dtype)[: like.numel()].view(like.shape).clone()
    return copies


def _as_bytes(tensor: Tensor) -> Tensor:
    """Returns a tensor's bytes, padded so that any dtype can start right after them."""
    data = tensor.contiguous().view(-1).view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % _ALIGNMENT))


def _is_upload(device: torch.device, tensor: Tensor) -> bool:
    return device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided


def _staged(tensor: Tensor) -> Tensor:
    """Returns a copy in pinned memory, which torch reuses only after the GPU has read it.

    `pin_memory()` would return a loader's pinned batch itself, which its owner may fill again too
    early.
    """
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor)
