"""The private torch APIs with which a trace takes over `scaled_dot_product_attention`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from shardir.interop.private.composites import composite, overriding

_SDPA: Any = torch.ops.aten.scaled_dot_product_attention.default


def overriding_sdpa(kernel: Callable[..., torch.Tensor]) -> AbstractContextManager[None]:
    """Sends every call to `kernel`, however the model imported the function.

    No public hook serves: torch picks a backend above autograd, so a dispatch mode would see only
    what it has picked.
    """
    return overriding({_SDPA: kernel})


def stock_sdpa(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Calls torch's own implementation, also while it is overridden."""
    return composite(_SDPA, *args, **kwargs)


def picks_math(*args: Any, **kwargs: Any) -> bool:
    """Returns whether eager PyTorch would run this call as plain matmuls on the CPU. Only the
    tensors' metadata is read.
    """
    choose: Any = torch.ops.aten._fused_sdp_choice.default
    if not torch.backends.cuda.math_sdp_enabled():
        return False
    return choose._op_dk(torch.DispatchKey.CPU, *args, **kwargs) == SDPBackend.MATH.value


@cache
def takes_causal_with_mask() -> bool:
    """Returns whether this torch lets a fused kernel have a mask as well as `is_causal`.

    From 2.14 on it refuses that.
    """
    with _disable_current_modes(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        x = torch.zeros(1, 1, 1, 1, dtype=torch.float32, device="cpu")
        try:
            stock_sdpa(x, x, x, x, is_causal=True)
        except RuntimeError:
            return False
    return True


def is_transforming() -> bool:
    """Returns whether `torch.func` or forward-mode autodiff is active.

    Neither can pass through a plain autograd function.
    """
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
