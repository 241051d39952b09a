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
    normed = x.reshape(-1, size) * scale
    products = rows * normed
    weight_grad = None
    if mask[1] and weight is not None:
        weight_grad = products.sum(0).view(shape).to(weight.dtype)
    # The norm undoes any change along the row itself, so that part of the gradient is taken out.
    along_row = products.mv(gains).unsqueeze(1)
    x_grad = (rows * gains).addcmul_(normed, along_row, value=-1 / size).mul_(scale)
    return x_grad.view(x.shape).to(x.dtype), weight_grad
