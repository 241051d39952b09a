"""Collectives between CPU processes over gloo's sockets."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch

from shardir.backend.collectives.interface import Sizes, Wait
from shardir.backend.collectives.shards import COMBINE
from shardir.comm.groups import NativeGroup, raises_peer_error
from shardir.dialects.dist.layout import Reduction

T = TypeVar("T")

# Messages between stages have the tag 0.
_COLLECTIVE_TAG = 1
_UNUSED_TAG = 2


class GlooGroup(NativeGroup):
    """A group whose gathers and scatters go straight from rank to rank.

    gloo's own all-gather copies twice, and its reduce-scatter reduces the whole tensor on each
    rank.
    """

    pack_limit = 1 << 20
    """In bytes. Smaller tensors are copied into buckets, and two ranks just swap them to reduce."""

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        if len(self.ranks) != 2 or tensor.nbytes > self.pack_limit:
            return super().all_reduce(tensor, reduction)
        # One exchange takes half the hops of a ring, and both ranks get the same bits.
        other = torch.empty_like(tensor)
        wait = self._swap(other, tensor)
        return lambda: (wait(), COMBINE[reduction](tensor, other, out=tensor))

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        outs = out.split_with_sizes(sizes)
        wait = self._exchange(outs, [part] * len(outs))
        outs[self.index].copy_(part)
        return wait

    def reduce_scatter(
        self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        outgoing = parts.split_with_sizes(sizes)
        first_peer = 1 if self.index == 0 else 0
        terms = []
        for index, part in enumerate(outgoing):
            if index == first_peer:  # its term lands in `out`, which saves a buffer
                terms.append(out)
            else:
                terms.append(part if index == self.index else torch.empty_like(out))
        wait = self._exchange(terms, outgoing)
        others = terms[:first_peer] + terms[first_peer + 1 :]
        return lambda: (wait(), combine(out, [out, *others], reduction))

    @raises_peer_error
    def all_gather_object(self, value: T) -> list[T]:
        return super().all_gather_object(value)

    def abort(self) -> None:
        # gloo has no abort, but it closes all the connections of a group when a receive times out.
        for peer in self._peers():
            with suppress(RuntimeError):
                work = self.handle.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

    def _exchange(self, incoming: Sequence[torch.Tensor], outgoing: Sequence[torch.Tensor]) -> Wait:
        """Starts to receive `incoming[i]` from each peer `i`, and to send it `outgoing[i]`."""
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
        """Starts an exchange between two ranks, as one collective.

        That has less latency than a send and a receive.
        """
        taken = [0 if index == self.index else incoming.numel() for index in range(2)]
        given = [0 if index == self.index else outgoing.numel() for index in range(2)]
        return self.all_to_all(incoming, outgoing, taken, given)

    def _peers(self) -> list[int]:
        return [index for index in range(len(self.ranks)) if index != self.index]

    @raises_peer_error
    def _start(self, function: Callable[..., Any], *arguments: object, **options: object) -> Wait:
        return functools.partial(_wait, function(*arguments, **options))


@raises_peer_error
def _wait(work: Any) -> None:
    work.wait()


def combine(out: torch.Tensor, terms: Sequence[torch.Tensor], reduction: Reduction) -> None:
    """Reduces two or more terms in their order. `out` may be one of the first two."""
    COMBINE[reduction](terms[0], terms[1], out=out)
    for term in terms[2:]:
        COMBINE[reduction](out, term, out=out)
