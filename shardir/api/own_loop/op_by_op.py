"""A call that cannot be traced runs as the model wrote it, on the live tensors."""

from collections.abc import Callable
from typing import Any

import torch

from shardir.api.own_loop.source import Arguments, call_with
from shardir.api.sharded_model import ShardedModel
from shardir.errors import ShardirError
from shardir.options import Options
from shardir.passes.remarks import remark_at
from shardir.runtime.local_batch import LocalBatch


class OpByOp:
    def __init__(self, forward: Callable[..., Any], sharded: ShardedModel, options: Options) -> None:
        self._forward, self._sharded, self._options = forward, sharded, options
        self._reasons: dict[object, ShardirError] = {}

    def known_reason(self, arguments: Arguments) -> ShardirError | None:
        """Why an earlier call like this one could not be traced."""
        return self._reasons.get(self._kind_of(arguments))

    def run(self, arguments: Arguments, reason: ShardirError, rows: LocalBatch | None) -> Any:
        """If the fault is the model's or the batch's, this raises it as one device would."""
        if rows is not None:
            raise reason
        result = call_with(self._forward, arguments)
        if all(reason.where != other.where for other in self._reasons.values()):
            cause = reason.message.partition(";")[0]
            remark_at(reason.where, f"this call runs op by op, which is slower, since it cannot be traced: {cause}")
        self._reasons[self._kind_of(arguments)] = reason
        return result

    def _kind_of(self, arguments: Arguments) -> object:
        training = getattr(getattr(self._forward, "__self__", None), "training", None)
        return training, torch.is_grad_enabled(), *((key, type(value)) for key, value in arguments.items())
