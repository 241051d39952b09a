"""One rank's side of `dist.route`, `dist.dispatch` and `dist.combine`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardir.backend.comm.interface import Comm, CommGroup
from shardir.backend.comm.transfers import Pending
from shardir.backend.kernels.experts import note_counts
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.mesh import Mesh
from shardir.interop.transfers import sent_to


@dataclass
class Route:
    """Where the rows of one batch go. Without a group they are only sorted."""

    order: Tensor
    """The rows in the order in which they are sent: by rank, then by expert."""
    link: Link | None = None

    def dispatch(self, rows: Tensor) -> Pending:
        parts, link = rows.index_select(0, self.order), self.link
        return (lambda: [parts]) if link is None else link.exchange(parts, link.sent, link.received, link.regroup)

    def combine(self, rows: Tensor) -> Pending:
        if (link := self.link) is None:
            restored = rows.index_select(0, self._places)
            return lambda: [restored]
        return link.exchange(rows.index_select(0, link.places), link.received, link.sent, self._places)

    @cached_property
    def _places(self) -> Tensor:
        return _inverse(self.order)


@dataclass
class Link:
    """The all-to-all of one route."""

    comm: Comm
    group: CommGroup
    sent: list[int]
    received: list[int]
    """The rows for, and from, each rank of the group."""
    regroup: Tensor
    """Rows arrive by rank, then by expert. This sorts them by expert."""

    @cached_property
    def places(self) -> Tensor:
        return _inverse(self.regroup)

    def exchange(self, parts: Tensor, outgoing: list[int], incoming: list[int], order: Tensor) -> Pending:
        width, buffer = math.prod(parts.shape[1:]), parts.new_empty(sum(incoming), *parts.shape[1:])
        own = outgoing[self.group.ranks.index(self.comm.rank)]
        self.comm.sent += (len(parts) - own) * width * parts.element_size()
        sizes = ([count * width for count in side] for side in (incoming, outgoing))
        wait = self.group.all_to_all(buffer.view(-1), parts.contiguous().view(-1), *sizes)

        def finish() -> list[Tensor]:
            wait()
            return [buffer.index_select(0, order)]

        return finish


def sort_locally(ids: Tensor) -> list[Route | Tensor]:
    """The results of a `dist.route` whose rank holds all experts."""
    own_ids, order = ids.long().sort(stable=True)
    return [Route(order), own_ids]


class Router:
    """Makes the routes of a rank whose group shares the experts as `experts` says.

    Rows are counted in bins: each rank's experts in turn. One more bin, after the last expert's, takes the rows that
    have no expert, so that every row comes back.
    """

    def __init__(self, mesh: Mesh, axes: Axes, experts: Dim, comm: Comm, device: torch.device) -> None:
        self.comm, self.group, self.count = comm, comm.group(mesh, axes), algebra.size_of(experts)
        held = [[e for run in algebra.runs(experts, mesh.coords(rank)) for e in run] for rank in self.group.ranks]
        next(own for own in reversed(held) if own).append(self.count)
        self.bins = [len(own) for own in held]
        self.index = self.group.ranks.index(comm.rank)
        self.bin_of = sent_to(device, _inverse(torch.tensor([expert for own in held for expert in own])))
        self.edges = torch.arange(self.count + 2, device=device)
        self.arriving = torch.arange(self.bins[self.index], device=device).repeat(len(held))
        """The expert of each count that this rank receives."""

    def __call__(self, ids: Tensor) -> list[Route | Tensor]:
        bins = self.bin_of.index_select(0, ids.clamp(max=self.count))
        sorted_bins, order = bins.sort(stable=True)
        # `bincount` would wait for the GPU, to learn the greatest bin.
        counts = torch.searchsorted(sorted_bins, self.edges).diff()
        coming = self._exchange(counts)
        going, by_source = torch.cat([counts, coming]).cpu().split([len(counts), len(coming)])  # the layer's one wait
        by_source = by_source.view(len(self.bins), self.bins[self.index])
        sent = [sum(part.tolist()) for part in going.split(self.bins)]
        received = by_source.sum(1).tolist()
        arrived = self.arriving.repeat_interleave(coming, output_size=sum(received)) if len(coming) else self.arriving
        own_ids, regroup = arrived.sort(stable=True)
        note_counts(own_ids, by_source.sum(0).tolist())
        return [Route(order, Link(self.comm, self.group, sent, received, regroup)), own_ids]

    def _exchange(self, counts: Tensor) -> Tensor:
        """Returns how many rows each rank has for each of this rank's bins, by rank and then by bin."""
        own = self.bins[self.index]
        coming = counts.new_empty(len(self.bins) * own)
        self.comm.sent += (len(counts) - own) * counts.element_size()
        self.group.all_to_all(coming, counts, [own] * len(self.bins), self.bins)()
        return coming


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
