"""Torch's copy-on-write tensors, which have no public name."""

import torch


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that shares the memory of `tensor`, until one of the two is written."""
    try:
        return torch._lazy_clone(tensor)  # pyright: ignore[reportPrivateImportUsage]
    except RuntimeError:  # its memory is not torch's own, as that of a mapped file is not
        return tensor.clone()
