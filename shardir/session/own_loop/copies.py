"""What takes the place of `forward` in a deep copy of a distributed model."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from shardir.interop.private.tracing import is_recording


class ForwardOfCopy:
    """Distributes a copy, such as a reference model, when it is first called or saved."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        distribute: Callable[[torch.nn.Module], object],
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._model = model
        self._forward = forward
        self._distribute = distribute
        self._distributed: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return self._forward(*args, **kwargs)
        return self.distributed()(*args, **kwargs)

    def distributed(self) -> Callable[..., Any]:
        """Returns the copy's distributed `forward`. The first call is collective."""
        if self._distributed is None:
            outermost = self._model.forward
            self._model.forward = self._forward
            self._distribute(self._model)
            self._distributed = self._model.forward
            if outermost is not self:  # another library has wrapped this one
                self._model.forward = outermost
        return self._distributed

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        model = copy.deepcopy(self._model, memo)
        return ForwardOfCopy(model, copy.deepcopy(self._forward, memo), self._distribute)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._model).forward, self._model)
