"""Gradients that each rank has accumulated by itself. They are reduced once, all together, when one is first needed."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.bulk import reshard_all
from shardir.eager.live.call import LiveCall
from shardir.eager.live.storage import Ref, Storage
from shardir.frontend.tracing.tape import aten
from shardir.runtime.shards import Shards


@dataclass(eq=False)
class _Sum:
    """A gradient's value is `reduced`, if there is any, plus the sum of `partial` over the ranks."""

    name: str
    partial: Shards
    layout: Layout
    reduced: Shards | None = None


class Unreduced:
    """Those of one model. A gradient that the loop drops is never reduced."""

    def __init__(self) -> None:
        self._sums: WeakKeyDictionary[Storage, _Sum] = WeakKeyDictionary()

    def storage(self, name: str, partial: Shards, layout: Layout, dtype: torch.dtype) -> Storage:
        """A gradient that will have `layout`."""
        storage = Storage([partial], dtype)
        self._put_off(storage, _Sum(name, partial, layout))
        return storage

    def add(self, target: Storage, source: Storage) -> bool:
        """Adds one of these gradients to a storage, if that needs no reduction."""
        new, old = self._sums[source], self._sums.get(target)
        if old is not None:
            if old.partial.layout != new.partial.layout:
                return False
            for rank, shard in new.partial.tensors.items():
                old.partial.tensors[rank].add_(shard)
            return True
        if target.on_write or len(target.copies) > 1 or target.best.layout != new.layout:
            return False
        self._put_off(target, _Sum(new.name, new.partial.clone(), new.layout, target.best))
        return True

    def __call__(self) -> None:
        """Collective. Ranks may free a dropped gradient at different times, but a parameter's `.grad` goes at once."""
        sums = sorted(self._sums.items(), key=lambda item: item[1].name)
        self._sums.clear()
        for storage, _ in sums:
            storage.unsettled = None
        sources, layouts = [own.partial for _, own in sums], [own.layout for _, own in sums]
        for (storage, own), value in zip(
            sums, reshard_all(sources, layouts, "the reduction of gradients"), strict=True
        ):
            for rank, shard in own.reduced.tensors.items() if own.reduced else ():
                shard.add_(value.tensors[rank])
            storage.copies = (own.reduced or value,)

    def _put_off(self, storage: Storage, sum_: _Sum) -> None:
        self._sums[storage], storage.unsettled = sum_, self


def accumulate(call: LiveCall) -> bool:
    """Does autograd's `p.grad += gradient` without a reduction. Returns whether the call was that."""
    if (
        call.op is not aten.add_.Tensor
        or call.kwargs
        or not all(isinstance(x, Ref) and not x.views for x in call.args)
    ):
        return False
    target, source = (ref.storage for ref in call.args)
    return (
        isinstance(source.unsettled, Unreduced)
        and target is not source
        and source.unsettled.add(target, source)
    )
