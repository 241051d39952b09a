"""Lets `x[mask] += y` be traced, though the shape of `x[mask]` depends on the mask's values.

The selected rows stay in their places in a copy of `x`. So all that they allow is to add something
to them, and to write them back through the same mask.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardir.frontend.tracing import masked_writes
from shardir.frontend.tracing.tape import flat
from shardir.interop.private import tracing as internals
from shardir.interop.private.tensor_meta import Meta

_SIGNS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}
_SIGNS_IN_PLACE = {"add_": 1, "__iadd__": 1, "sub_": -1, "__isub__": -1}


@dataclass(frozen=True)
class Selector:
    """A mask as it was when it selected some rows, with what the recorder does for those."""

    mask: Tensor
    is_same: Callable[[Tensor], bool]
    """Returns whether a tensor is known to have the values of `mask`."""
    require: masked_writes.Require
    refuse: Callable[[], NoReturn]


class MaskedRows(Tensor):
    """Stands for `x[mask]`. Any other use than those above refuses the trace, as its `shape` does."""

    dense: Tensor
    selector: Selector

    @staticmethod
    def of(dense: Tensor, selector: Selector) -> MaskedRows:
        rows = internals.wrapper_tensor(MaskedRows, Meta.dense((0,), dense.dtype), dense.device)
        rows.dense = dense
        rows.selector = selector
        return rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if len(args) == 2 and not kwargs:
            first, second = args
            if isinstance(first, MaskedRows) and name in _SIGNS_IN_PLACE:
                first.dense.add_(first._spread(second), alpha=_SIGNS_IN_PLACE[name])
                return first
            if isinstance(second, MaskedRows) and _SIGNS.get(name) == 1:
                first, second = second, first
            if isinstance(first, MaskedRows) and name in _SIGNS:
                total = first.dense.add(first._spread(second), alpha=_SIGNS[name])
                return MaskedRows.of(total, first.selector)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = flat([*args, *(kwargs or {}).values()])
        next(each for each in given if isinstance(each, MaskedRows)).selector.refuse()

    def written_to(self, target: Tensor, index: Any) -> Tensor:
        """Returns `target` after `target[index] = self`."""
        mask = masked_writes.mask_in(index, target)
        fits = (target.shape, target.dtype) == (self.dense.shape, self.dense.dtype)
        if mask is None or not fits or not self.selector.is_same(mask):
            self.selector.refuse()
        return torch.where(masked_writes.widened(mask, target), self.dense, target)

    def _spread(self, term: Any) -> Any:
        """Returns a number, one row or a row for each of these, as a term for their dense form."""
        dense = self.dense
        selector = self.selector
        if type(term) is int or (type(term) is float and dense.is_floating_point()):
            return term if dense.dtype != torch.bool else selector.refuse()
        if not isinstance(term, Tensor) or (term.dtype, term.device) != (dense.dtype, dense.device):
            selector.refuse()
        zeros = torch.zeros_like(dense)
        spread = masked_writes.assigned(zeros, selector.mask, term, selector.require)
        if spread is None or spread.shape != dense.shape:
            selector.refuse()
        return spread
