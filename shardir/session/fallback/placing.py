"""What becomes of `shardir.constrain` and `shardir.manual` where no program is being traced."""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from shardir.frontend.tracing.sources import position_here
from shardir.passes.remarks import remark_at
from shardir.runtime.shards import ShardedTensor
from shardir.session.nesting import is_inside_forward
from shardir.support.errors import ShardirError

_untraceable: ContextVar[ShardirError | None] = ContextVar("untraceable", default=None)


@contextmanager
def refusing_layouts(reason: ShardirError | None) -> Generator[None]:
    """Makes both an error in the block, which runs a call that has no program for this `reason`."""
    token = _untraceable.set(reason)
    try:
        yield
    finally:
        _untraceable.reset(token)


def note_untraced(name: str, tensors: Iterable[torch.Tensor]) -> None:
    """Raises or remarks if the function `name` is called on a mesh, where it cannot act."""
    if torch.compiler.is_dynamo_compiling():  # as in a branch of `torch.cond` on one device
        return
    if torch.compiler.is_exporting():
        remark_at(
            "{}:{}".format(*position_here()),
            f"torch.export does not keep {name}; give shardir the model itself to have it honoured",
        )
    elif reason := _untraceable.get():
        raise ShardirError(
            f"this call would have to run op by op, where {name} cannot be honoured. "
            f"Mend what keeps it from being compiled: {reason.message}",
            reason.where,
        )
    elif is_inside_forward() or any(isinstance(tensor, ShardedTensor) for tensor in tensors):
        _remark_once(name, *position_here())


@cache
def _remark_once(name: str, file: str, line: int) -> None:
    remark_at(
        f"{file}:{line}",
        f"{name} has no effect on layouts here, since only a call of the whole model is compiled",
    )
