"""The settings that torch keeps in C++, which no walk over Python objects can see."""

import torch

_cuda = torch.backends.cuda
_cudnn = torch.backends.cudnn


def torch_switches() -> tuple[object, ...]:
    """Returns the settings that a model may ask for, or that choose its kernels.

    A trace holds only while the whole tuple is equal.
    """
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        _cuda.matmul.fp32_precision,
        _cuda.flash_sdp_enabled(),
        _cuda.mem_efficient_sdp_enabled(),
        _cuda.cudnn_sdp_enabled(),
        _cuda.math_sdp_enabled(),
        _cudnn.enabled,
        _cudnn.benchmark,
        _cudnn.deterministic,
    )
