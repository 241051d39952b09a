"""Copies from the host to a GPU that do not make the host wait."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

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
        return tensor.to(device).contiguous()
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


def _is_upload(device: torch.device, tensor: Tensor) -> bool:
    return device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided


def _staged(tensor: Tensor) -> Tensor:
    """Returns a copy in pinned memory, which torch reuses only after the GPU has read it.

    `pin_memory()` would return a loader's pinned batch itself, which its owner may fill again too
    early.
    """
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor)
