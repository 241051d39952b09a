"""Gives a trace's `x[mask]` the stand-in of `masked_rows.py`.

That takes a function mode, which slows every op. So only a trace that has been refused at such an
index is made again with it. An override of `__getitem__` would not do: torch would then take each
traced tensor for a sequence.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardir.frontend.tracing.masked_rows import MaskedRows, Selector
from shardir.frontend.tracing.masked_writes import mask_in
from shardir.frontend.tracing.recorder import Recorder, Traced


class MaskedReads(TorchFunctionMode):
    """Returns `MaskedRows` for an index by a mask whose values are unknown."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._selectors: list[weakref.ref[Selector]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[0], Traced):
            tensor, index = args
            mask = mask_in(index, tensor)
            if mask is not None and mask.ndim and self._recorder.has_no_values(mask):
                return MaskedRows.of(tensor.clone(), self._selector(mask))
        return func(*args, **(kwargs or {}))

    def refuse_survivors(self) -> None:
        """Raises if some masked rows are still alive, since the model has returned or stored them."""
        for reference in self._selectors:
            if selector := reference():
                selector.refuse()

    def _selector(self, mask: torch.Tensor) -> Selector:
        recorder = self._recorder
        value = recorder.read(mask)
        refuse = partial(recorder.refuse, recorder.depends_on_values())
        found = Selector(
            mask.clone(), lambda x: recorder.read(x) is value, recorder.require, refuse
        )
        self._selectors.append(weakref.ref(found))
        return found
