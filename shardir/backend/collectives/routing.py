"""Sends rows to the ranks that hold their experts, and brings the results back.

This is one rank's side of `dist.route`, which makes a `Route`, and of `dist.dispatch` and
`dist.combine`, which follow it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from shardir.backend.collectives.interface import Comm, CommGroup
from shardir.backend.collectives.transfers import Pending
from shardir.backend.kernels.experts import note_counts
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.mesh import Mesh
from shardir.interop.transfers import sent_to


@dataclass
class Route:
    """Where the rows of one batch go."""

    order: Tensor
    """The rows in the order in which they are sent: by rank, then by expert."""
    exchange: RouteExchange | None = None
    """None if this rank holds all experts, so that the rows are only sorted."""

    def dispatch(self, rows: Tensor) -> Pending:
        """Sends rows to their experts. The result has those for this rank's, sorted by expert."""
        parts = rows.index_select(0, self.order)
        if (exchange := self.exchange) is None:
            return lambda: [parts]
        return exchange.start(parts, exchange.sent, exchange.received, exchange.regroup)

    def combine(self, rows: Tensor) -> Pending:
        """Undoes `dispatch`: each row goes back to the rank and the place that it came from."""
        if (exchange := self.exchange) is None:
            restored = rows.index_select(0, self._places)
            return lambda: [restored]
        parts = rows.index_select(0, exchange.places)
        return exchange.start(parts, exchange.received, exchange.sent, self._places)

    @cached_property
    def _places(self) -> Tensor:
        return _inverse(self.order)


@dataclass
class RouteExchange:
    """The all-to-all of one route, in either direction."""

    comm: Comm
    group: CommGroup
    sent: list[int]
    """How many rows a dispatch sends to each rank of the group."""
    received: list[int]
    """How many rows a dispatch receives from each."""
    regroup: Tensor
    """Rows arrive by rank, then by expert. This sorts them by expert."""

    @cached_property
    def places(self) -> Tensor:
        """The inverse of `regroup`."""
        return _inverse(self.regroup)

    def start(
        self, parts: Tensor, outgoing: list[int], incoming: list[int], order: Tensor
    ) -> Pending:
        """Sends and receives that many rows for each rank, and puts those received in `order`."""
        width = math.prod(parts.shape[1:])
        buffer = parts.new_empty(sum(incoming), *parts.shape[1:])
        own = outgoing[self.group.ranks.index(self.comm.rank)]
        self.comm.sent += (len(parts) - own) * width * parts.element_size()
        sizes = ([count * width for count in side] for side in (incoming, outgoing))
        wait = self.group.all_to_all(buffer.view(-1), parts.contiguous().view(-1), *sizes)

        def finish() -> list[Tensor]:
            wait()
            return [buffer.index_select(0, order)]

        return finish


def sort_locally(ids: Tensor) -> list[Route | Tensor]:
    """Returns the route and the sorted ids of a `dist.route` whose rank holds all experts."""
    own_ids, order = ids.long().sort(stable=True)
    return [Route(order), own_ids]


class Router:
    """Makes the route for each batch, on a rank whose group shares out the experts.

    Rows are counted in bins: one for each expert, rank by rank. One more bin, after the last
    expert's, takes the rows that have no expert, so that every row comes back.
    """

    def __init__(
        self, mesh: Mesh, axes: Axes, experts: Dim, comm: Comm, device: torch.device
    ) -> None:
        self.comm = comm
        self.group = comm.group(mesh, axes)
        self.count = algebra.size_of(experts)
        self.index = self.group.ranks.index(comm.rank)
        held = [list(chain(*algebra.runs(experts, mesh.coords(rank)))) for rank in self.group.ranks]
        last_holder = next(own for own in reversed(held) if own)
        last_holder.append(self.count)  # the bin for rows with no expert
        self.bins = [len(own) for own in held]
        """How many bins each rank has."""
        self.bin_of = sent_to(device, _inverse(torch.tensor(list(chain(*held)))))
        """The bin of each expert."""
        self.edges = torch.arange(self.count + 2, device=device)
        self.arriving = torch.arange(self.bins[self.index], device=device).repeat(len(held))
        """For each count that this rank receives, which of its own experts that is for."""

    def __call__(self, ids: Tensor) -> list[Route | Tensor]:
        """Returns the route of rows for the experts `ids`, and the sorted ids of those to come."""
        bins = self.bin_of.index_select(0, ids.clamp(max=self.count))
        sorted_bins, order = bins.sort(stable=True)
        # `bincount` would wait for the GPU, to learn the greatest bin.
        counts = torch.searchsorted(sorted_bins, self.edges).diff()
        coming = self._exchange(counts)
        on_host = torch.cat([counts, coming]).cpu()  # the layer's one wait for the GPU
        going, by_source = on_host.split([len(counts), len(coming)])
        by_source = by_source.view(len(self.bins), self.bins[self.index])
        sent = [sum(part.tolist()) for part in going.split(self.bins)]
        received = by_source.sum(1).tolist()
        arrived = self.arriving
        if len(coming):
            arrived = arrived.repeat_interleave(coming, output_size=sum(received))
        own_ids, regroup = arrived.sort(stable=True)
        note_counts(own_ids, by_source.sum(0).tolist())
        exchange = RouteExchange(self.comm, self.group, sent, received, regroup)
        return [Route(order, exchange), own_ids]

    def _exchange(self, counts: Tensor) -> Tensor:
        """Returns how many rows each rank has for each of this rank's bins, rank by rank."""
        own = self.bins[self.index]
        coming = counts.new_empty(len(self.bins) * own)
        self.comm.sent += (len(counts) - own) * counts.element_size()
        self.group.all_to_all(coming, counts, [own] * len(self.bins), self.bins)()
        return coming


def _inverse(order: Tensor) -> Tensor:
    """Returns the permutation that undoes `order`."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
