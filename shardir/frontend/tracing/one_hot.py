"""Records `one_hot` so that a label outside the classes raises, as it does in eager PyTorch.

For a traced tensor, torch only compares with each class, and so would give a row of zeros.
"""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from shardir.frontend.tracing.tape import aten
from shardir.interop.private.composites import composite, overriding


def checked_one_hot() -> AbstractContextManager[None]:
    return overriding({aten.one_hot.default: _one_hot})


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """Looks the labels up among the classes. That checks them with no wait for the device."""
    if labels.dtype != torch.int64 or num_classes < 1:
        return composite(aten.one_hot.default, labels, num_classes)
    classes = torch.arange(num_classes, device=labels.device)
    found = classes.expand(*labels.shape, -1).gather(-1, labels.unsqueeze(-1))
    return (found == classes).long()
