"""What becomes of `shardir.constrain` and `shardir.manual` where no program is being traced."""

from collections.abc import Iterable
from functools import cache

import torch

from shardir.frontend.tracing.sources import position_here
from shardir.passes.remarks import remark_at
from shardir.runtime.shards import ShardedTensor
from shardir.session.nesting import is_inside_forward
from shardir.support.errors import ShardirError


class NeedsProgramError(ShardirError):
    """A call that runs op by op has reached something that only a program can do."""


def note_untraced(name: str, tensors: Iterable[torch.Tensor]) -> None:
    """Raises in a forward pass that runs op by op, and remarks on live tensors outside one."""
    if is_inside_forward():
        raise NeedsProgramError(f"this call runs op by op, where {name} cannot be honoured")
    if any(isinstance(tensor, ShardedTensor) for tensor in tensors):
        _remark_once(name, *position_here())


@cache
def _remark_once(name: str, file: str, line: int) -> None:
    remark_at(
        f"{file}:{line}",
        f"{name} has no effect on layouts outside the model's call; move it into forward",
    )
