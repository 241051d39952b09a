"""Runs SGD and Adam on lists of tensors, in place, with torch's fused kernels.

Both divide the gradients by `grad_scale`, and change nothing if `skip` is not zero. Those are
tensors, so the host need not wait to learn the gradient norm.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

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
    """Does one step of Adam, or with `decoupled` of AdamW. `peaks` are AMSGrad's maxima."""
    grads, guards = _prepared(grads, means[0].dtype, grad_scale, skip)
    _count_step(steps, guards)
    kernel = kernels.fused_adamw_ if decoupled else kernels.fused_adam_
    counts = [step if step.dtype == torch.float32 else step.float() for step in steps]
    tensors = parameters, grads, means, squares, peaks
    with _as_kernel_takes(means[0].dtype, *tensors, counts=counts) as columns:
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
    """Does one step of SGD. `buffers` hold the momentum, if there is any."""
    dtype = torch.promote_types(parameters[0].dtype, torch.float32)
    grads, guards = _prepared(grads, dtype, grad_scale, skip)
    if not buffers or not options["momentum"]:
        buffers = ()
        steps = ()
        options["momentum"] = 0.0
    # Reading the counts stalls a GPU. But a buffer starts as zeros, so only dampening makes the
    # first step differ from the others.
    if steps and options["dampening"]:
        firsts = [not step for step in steps]
    else:
        firsts = [False] * len(parameters)
    for first in set(firsts):
        are_chosen = [own == first for own in firsts]
        chosen = [list(compress(column, are_chosen)) for column in (parameters, grads, buffers)]
        with _as_kernel_takes(dtype, *chosen) as columns:
            if columns[0]:
                kernels.fused_sgd_(*columns[:3], is_first_step=first, **options, **guards)  # pyright: ignore
    _count_step(steps, guards)


def _prepared(
    grads: Tensors, dtype: torch.dtype, grad_scale: Tensor | None, skip: Tensor | None
) -> tuple[Tensors, dict[str, Tensor]]:
    """Returns contiguous gradients of `dtype`, and the kernel's keywords to scale and skip."""
    grads = [
        grad.contiguous() if grad.dtype == dtype else grad.to(dtype).contiguous() for grad in grads
    ]
    guards = {} if skip is None else {"found_inf": skip.ne(0).float()}
    if grad_scale is not None and dtype in (torch.float64, torch.complex128):
        kernels.foreach_div_(grads, grad_scale)  # the kernel's own scale has only 32 bits
    elif grad_scale is not None:
        guards["grad_scale"] = grad_scale.float()
    return grads, guards


def _count_step(steps: Tensors, guards: dict[str, Tensor]) -> None:
    """Adds 1 to each count of steps, unless this step is skipped."""
    if not steps:
        return
    if "found_inf" in guards:
        amount = (1 - guards["found_inf"]).to(steps[0].dtype)
    else:
        amount = steps[0].new_ones(())  # a number would be wrapped anew for each CPU tensor
    kernels.foreach_add_(list(steps), amount, alpha=1)


@contextmanager
def _as_kernel_takes(
    dtype: torch.dtype, *columns: Tensors, counts: Tensors = ()
) -> Iterator[list[list[Tensor]]]:
    """Gives the columns, and then `counts`, as the kernels take them: real, of one dtype, not
    empty.

    A column has one tensor for each parameter. Any copies are written back at the end.
    """
    kept = [index for index, parameter in enumerate(columns[0]) if parameter.numel()]
    originals = [[column[at] for at in kept] if column else [] for column in (*columns, counts)]
    if not dtype.is_complex and columns[0][0].dtype == dtype:
        yield originals
        return
    widened = [[x.to(dtype) for x in column] for column in originals[:-1]]
    real = (
        [list(map(torch.view_as_real, each)) for each in widened] if dtype.is_complex else widened
    )
    yield [*real, originals[-1]]
    for old, new in zip(originals, widened, strict=False):
        for target, source in zip(old, new, strict=True):
            if target is not source:
                target.copy_(source)
