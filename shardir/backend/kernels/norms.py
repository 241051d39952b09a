"""Kernels for the gradient norm, and for RMS norm's backward where torch has none."""

import math

import torch


def sum_of_squares(
    x: torch.Tensor, dims: list[int] | None, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Returns the sum of `abs(x) ** 2` over `dims`, or over all, computed in `dtype`."""
    x = x.abs() if x.is_complex() else x
    if x.is_cuda and x.is_floating_point() and x.dtype.itemsize <= dtype.itemsize:
        return torch.linalg.vector_norm(x, 2, dims, dtype=dtype).square().reshape(shape)
    # The CPU's norm adds up term by term, which loses digits on a large tensor. Its sum does not.
    x = x.to(dtype)
    return (x * x).sum(dims).reshape(shape)


def rms_norm_gradients(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: list[int],
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    mask: list[bool],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the gradients of RMS norm's input and weight, as torch's kernel for CUDA does.

    `scale` is the reciprocal of each row's root mean square, and `mask` says which are wanted.
    """
    size = math.prod(shape)
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale = scale.reshape(-1, 1).to(dtype)
    rows = grad.reshape(-1, size).to(dtype)
    gains = rows.new_ones(size) if weight is None else weight.reshape(size).to(dtype)
    wants_weight = mask[1] and weight is not None
    # With means of zero, layer norm's kernel does the same in one pass, but for one term: it also
    # takes each row's mean out of the gradient.
    x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward.default(
        rows,
        x.reshape(-1, size).to(dtype),
        [size],
        torch.zeros_like(scale),
        scale,
        gains,
        None,
        [True, wants_weight, False],
    )
    x_grad.add_(rows.mv(gains).unsqueeze(1).mul_(scale), alpha=1 / size)
    x_grad = x_grad.view(x.shape).to(x.dtype)
    if weight is None or not wants_weight:
        return x_grad, None
    return x_grad, weight_grad.view(shape).to(weight.dtype)
