"""Lowers `optim.fused` to one call of torch's fused optimizer kernel, which works in place."""

from functools import partial

from xdsl.ir import SSAValue, Use

from shardir.backend.kernels import optimizers
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.optim import AdamOp, FusedUpdateOp, SgdOp

_KERNELS = {
    AdamOp: (optimizers.adam, ("maximize", "decoupled")),
    SgdOp: (optimizers.sgd, ("maximize", "nesterov")),
}
"""For each kind of update, its kernel, and the attributes that the kernel takes as flags."""


def is_learning_rate(value: SSAValue) -> bool:
    """Whether a value is used only as the kernels' `lr`, for which they also take a tensor."""
    return value.first_use is not None and all(map(_is_use_as_rate, value.uses))


def _is_use_as_rate(use: Use) -> bool:
    return isinstance(use.operation, FusedUpdateOp) and use.index == use.operation.first_shared


@lowering(FusedUpdateOp)
def _update(e: Emitter, op: FusedUpdateOp) -> Lowered:
    shared = op.update_type.DEFAULTS | op.shared
    olds = [value for parameter, _, *slots in op.rows for value in (parameter, *slots)]
    # Each is updated in its state's own tensor where it can be, and else in a copy.
    changes = zip(olds, op.results, strict=True)
    updated = [e.destination(new, over=old) or e.take(old) for old, new in changes]
    overwrites_grads = "grad_scale" in shared  # the kernel writes the unscaled gradients back
    grads = [e.take(grad) if overwrites_grads else e[grad] for _, grad, *_ in op.rows]
    kernel, flag_names = _KERNELS[op.update_type]
    flags = {name: bool(op.arg(name)) for name in flag_names}
    # The kernel takes a list of all parameters, and then a list for each slot.
    width = op.results_per_update
    columns = [updated[index::width] for index in range(width)]
    e.call(partial(kernel, **flags), grads, *columns, **shared)
    return updated
