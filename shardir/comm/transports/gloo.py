"""Collectives between CPU processes over gloo's sockets."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch

from shardir.backend.collectives.interface import Sizes, Wait
from shardir.backend.collectives.shards import COMBINE
from shardir.comm.groups import NativeGroup, reporting
from shardir.dialects.dist.layout import Reduction

T = TypeVar("T")

_COLLECTIVE_TAG, _UNUSED_TAG = 1, 2
"""Messages between stages have the tag 0."""


class GlooGroup(NativeGroup):
    """gloo's gather copies twice and its reduce-scatter reduces everything, so these go straight between the ranks."""

    pack_limit = 1 << 20

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        if len(self.ranks) != 2 or tensor.nbytes > self.pack_limit:
            return super().all_reduce(tensor, reduction)
        # One exchange takes half the hops of a ring, and both ranks get the same bits.
        wait = self._swap(other := torch.empty_like(tensor), tensor)
        return lambda: (wait(), COMBINE[reduction](tensor, other, out=tensor))

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        outs = out.split_with_sizes(sizes)
        wait = self._exchange(outs, [part] * len(outs))
        outs[self.index].copy_(part)
        return wait

    def reduce_scatter(
        self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        outgoing, first = parts.split_with_sizes(sizes), int(self.index == 0)
        terms = [
            out if i == first else part if i == self.index else torch.empty_like(out)
            for i, part in enumerate(outgoing)
        ]
        wait = self._exchange(terms, outgoing)
        return lambda: (wait(), combine(out, [out, *terms[:first], *terms[first + 1 :]], reduction))

    @reporting
    def all_gather_object(self, value: T) -> list[T]:
        return super().all_gather_object(value)

    def abort(self) -> None:
        """gloo has no abort, but it closes all the connections of a group when a receive times out."""
        for peer in self._peers():
            with suppress(RuntimeError):
                self.handle.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                    timedelta(milliseconds=1)
                )

    def _exchange(self, incoming: Sequence[torch.Tensor], outgoing: Sequence[torch.Tensor]) -> Wait:
        if len(self.ranks) == 2:
            return self._swap(incoming[1 - self.index], outgoing[1 - self.index])
        waits = [
            self._message(start, [tensors[peer]], peer, _COLLECTIVE_TAG)
            for start, tensors in ((self.handle.recv, incoming), (self.handle.send, outgoing))
            for peer in self._peers()
            if tensors[peer].numel()
        ]
        return lambda: [wait() for wait in waits]

    def _swap(self, incoming: torch.Tensor, outgoing: torch.Tensor) -> Wait:
        """Between two ranks. As one collective, it has less latency than a send and a receive."""
        sizes = (
            [0 if i == self.index else tensor.numel() for i in range(2)]
            for tensor in (incoming, outgoing)
        )
        return self.all_to_all(incoming, outgoing, *sizes)

    def _peers(self) -> list[int]:
        return [index for index in range(len(self.ranks)) if index != self.index]

    @reporting
    def _start(self, function: Callable[..., Any], *arguments: object, **options: object) -> Wait:
        return functools.partial(_wait, function(*arguments, **options))


@reporting
def _wait(work: Any) -> None:
    work.wait()


def combine(out: torch.Tensor, terms: Sequence[torch.Tensor], reduction: Reduction) -> None:
    """Reduces two or more terms in their order. `out` may be one of the first two."""
    COMBINE[reduction](terms[0], terms[1], out=out)
    for term in terms[2:]:
        COMBINE[reduction](out, term, out=out)
