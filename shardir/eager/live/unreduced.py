"""Gradients that each rank has accumulated by itself.

They are reduced once, all together, when one is first needed.
"""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.bulk import reshard_all
from shardir.eager.live.op_call import OpCall
from shardir.eager.live.storage import Ref, Storage
from shardir.frontend.tracing.tape import aten
from shardir.runtime.shards import Shards, update_all


@dataclass(eq=False)
class _Sum:
    """A gradient whose value is the sum of `partial` over the ranks, plus any `reduced`."""

    name: str
    partial: Shards
    layout: Layout
    reduced: Shards | None = None


class Unreduced:
    """One model's gradients that are still partial sums over the ranks.

    It is the `unsettled` work of each of their storages, so reading one reduces them all. A
    gradient that the loop drops is never reduced.
    """

    def __init__(self) -> None:
        self._sums: WeakKeyDictionary[Storage, _Sum] = WeakKeyDictionary()

    def storage(self, name: str, partial: Shards, layout: Layout, dtype: torch.dtype) -> Storage:
        """Returns the storage of a gradient, which has `layout` once it is reduced."""
        storage = Storage([partial], dtype)
        self._put_off(storage, _Sum(name, partial, layout))
        return storage

    def add(self, target: Storage, source: Storage) -> bool:
        """Adds `source`, one of these gradients, to `target`, if that needs no reduction.

        Returns whether it did.
        """
        new = self._sums[source]
        old = self._sums.get(target)
        if old is not None:
            if old.partial.layout != new.partial.layout:
                return False
            update_all("add_", [old.partial], [new.partial])
            return True
        if target.on_write or len(target.copies) > 1 or target.best.layout != new.layout:
            return False
        self._put_off(target, _Sum(new.name, new.partial.clone(), new.layout, target.best))
        return True

    def __call__(self) -> None:
        """Reduces all the gradients, in order of name. Collective.

        Ranks may free a dropped gradient at different times, but a parameter's `.grad` goes at
        once.
        """
        sums = sorted(self._sums.items(), key=lambda item: item[1].name)
        self._sums.clear()
        for storage, _ in sums:
            storage.unsettled = None
        sources = [own.partial for _, own in sums]
        layouts = [own.layout for _, own in sums]
        values = reshard_all(sources, layouts, "the reduction of gradients")
        for (storage, own), value in zip(sums, values, strict=True):
            if own.reduced:
                update_all("add_", [own.reduced], [value])
            elif own.partial.is_on_host and not value.is_on_host:
                value = value.offloaded()
            storage.copies = (own.reduced or value,)

    def _put_off(self, storage: Storage, sum_: _Sum) -> None:
        self._sums[storage] = sum_
        storage.unsettled = self


def accumulate(call: OpCall) -> bool:
    """Runs autograd's `p.grad += gradient` with no reduction. Returns whether the call was that."""
    if call.op is not aten.add_.Tensor or call.kwargs:
        return False
    if not all(isinstance(operand, Ref) and not operand.views for operand in call.args):
        return False
    target, source = (ref.storage for ref in call.args)
    if target is source or not isinstance(source.unsettled, Unreduced):
        return False
    return source.unsettled.add(target, source)
