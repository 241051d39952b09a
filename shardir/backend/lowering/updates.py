"""`optim.fused`, as one call of torch's fused optimizer kernel."""

from functools import partial

from xdsl.ir import SSAValue

from shardir.backend.kernels import optimizers
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.optim import AdamOp, FusedUpdateOp, SgdOp

_KERNELS = {
    AdamOp: (optimizers.adam, ("maximize", "decoupled")),
    SgdOp: (optimizers.sgd, ("maximize", "nesterov")),
}
"""Each with the attributes that it takes as flags."""


def is_learning_rate(value: SSAValue) -> bool:
    """Whether only the kernels' `lr` takes a value, so that a tensor may stand for it."""
    return value.first_use is not None and all(
        isinstance(use.operation, FusedUpdateOp) and use.index == use.operation.first_shared for use in value.uses
    )


@lowering(FusedUpdateOp)
def _update(e: Emitter, op: FusedUpdateOp) -> Lowered:
    shared = op.update_type.DEFAULTS | op.shared
    olds = [value for parameter, _, *slots in op.rows for value in (parameter, *slots)]
    news = [e.destination(new, over=old) or e.take(old) for old, new in zip(olds, op.results, strict=True)]
    # With a scale, the kernel writes the unscaled gradients back.
    grads = [e.take(gradient) if "grad_scale" in shared else e[gradient] for _, gradient, *_ in op.rows]
    kernel, flags = _KERNELS[op.update_type]
    columns = (news[index :: op.results_per_update] for index in range(op.results_per_update))
    e.call(partial(kernel, **{flag: bool(op.arg(flag)) for flag in flags}), grads, *columns, **shared)
    return news
