"""SGD and Adam on lists of tensors, in place, by torch's fused kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardir.interop.private import kernels

Tensors = Sequence[Tensor]


def adam(
    grads: Tensors,
    parameters: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    peaks: Tensors = (),
    *,
    decoupled: bool,
    grad_scale: Tensor | None = None,
    skip: Tensor | None = None,
    **options: float,
) -> None:
    grads, guards = _guarded(grads, means[0].dtype, grad_scale, skip)
    _advance(steps, guards)
    kernel = kernels.fused_adamw_ if decoupled else kernels.fused_adam_
    counts = [step if step.dtype == torch.float32 else step.float() for step in steps]
    with _alike(means[0].dtype, parameters, grads, means, squares, peaks, counts=counts) as columns:
        if columns[0]:
            kernel(*columns, amsgrad=bool(peaks), **options, **guards)  # pyright: ignore


def sgd(
    grads: Tensors,
    parameters: Tensors,
    buffers: Tensors = (),
    steps: Tensors = (),
    *,
    grad_scale: Tensor | None = None,
    skip: Tensor | None = None,
    **options: float,
) -> None:
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    grads, guards = _guarded(grads, dtype, grad_scale, skip)
    if not buffers or not options["momentum"]:
        buffers, steps, options["momentum"] = (), (), 0.0
    # From a buffer of zeros, only dampening makes the first step differ, and reading the counts stalls a GPU.
    firsts = [not step for step in steps] if steps and options["dampening"] else [False] * len(parameters)
    for first in set(firsts):
        rows = [[x for x, its in zip(xs, firsts, strict=False) if its == first] for xs in (parameters, grads, buffers)]
        with _alike(dtype, *rows) as columns:
            if columns[0]:
                kernels.fused_sgd_(*columns[:3], is_first_step=first, **options, **guards)  # pyright: ignore
    _advance(steps, guards)


def _guarded(
    grads: Tensors, dtype: torch.dtype, grad_scale: Tensor | None, skip: Tensor | None
) -> tuple[Tensors, dict[str, Tensor]]:
    """Contiguous gradients of the dtype of the arithmetic, and the kernel's arguments for scaling and skipping."""
    grads = [grad.contiguous() if grad.dtype == dtype else grad.to(dtype).contiguous() for grad in grads]
    guards = {} if skip is None else {"found_inf": skip.ne(0).float()}
    if grad_scale is not None and dtype in (torch.float64, torch.complex128):  # the kernel's scale has 32 bits
        kernels.foreach_div_(grads, grad_scale)
    elif grad_scale is not None:
        guards["grad_scale"] = grad_scale.float()
    return grads, guards


def _advance(steps: Tensors, guards: dict[str, Tensor]) -> None:
    if not steps:
        return
    amount = (1 - guards["found_inf"]).to(steps[0].dtype) if "found_inf" in guards else steps[0].new_ones(())
    kernels.foreach_add_(list(steps), amount, alpha=1)  # a number would be wrapped anew for each CPU tensor


@contextmanager
def _alike(dtype: torch.dtype, *columns: Tensors, counts: Tensors = ()) -> Iterator[list[list[Tensor]]]:
    """The kernels take real tensors of one dtype, and no empty ones. Copies are written back at the end."""
    kept = [index for index, parameter in enumerate(columns[0]) if parameter.numel()]
    originals = [[column[index] for index in kept] if column else [] for column in (*columns, counts)]
    if not dtype.is_complex and columns[0][0].dtype == dtype:
        yield originals
        return
    widened = [[x.to(dtype) for x in column] for column in originals[:-1]]
    yield [*([torch.view_as_real(x) if dtype.is_complex else x for x in column] for column in widened), originals[-1]]
    for old, new in zip(originals, widened, strict=False):
        for target, source in zip(old, new, strict=True):
            if target is not source:
                target.copy_(source)
