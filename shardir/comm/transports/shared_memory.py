"""Collectives between CPU processes on one node, through shared memory and not sockets."""

from __future__ import annotations

from datetime import timedelta

import torch
import torch.distributed as dist

from shardir.backend.collectives.interface import Sizes, Wait, done
from shardir.comm.groups import PeerError, raises_peer_error
from shardir.comm.transports.gloo import GlooGroup, combine
from shardir.comm.transports.mailboxes import Mailboxes
from shardir.dialects.dist.layout import Reduction

_LATENCY_BYTES = 1 << 16
"""Up to this size, reading every rank's whole tensor costs less than meeting twice."""

_HEADER_BYTES = 64


class NodeGroup(GlooGroup):
    """A group whose collectives go through `Mailboxes`, in as many rounds as the data needs.

    They all block, since the core that would compute also moves the data. Broadcasts and messages
    still use gloo.
    """

    pack_limit = 1 << 17

    def __init__(self, group: GlooGroup, boxes: Mailboxes, timeout: timedelta) -> None:
        super().__init__(group.handle, group.ranks, group.ranks[group.index], group.activity)
        self._timeout = timeout
        self._use(boxes)

    @staticmethod
    def open(group: GlooGroup, timeout: timedelta) -> NodeGroup | None:
        """Returns `group` in this form, or None if its ranks cannot share memory. Collective."""
        boxes = _mailboxes(group, timeout)
        return boxes and NodeGroup(group, boxes, timeout)

    def abort(self) -> None:
        self._boxes.close()
        super().abort()

    def reconnect(self, handle: dist.ProcessGroup) -> None:
        super().reconnect(handle)
        if (boxes := _mailboxes(self, self._timeout)) is None:
            raise PeerError("the ranks can no longer share memory; start the job again")
        self._use(boxes)

    def _use(self, boxes: Mailboxes) -> None:
        self._boxes = boxes
        self.slots = boxes.slots
        self.meet = raises_peer_error(boxes.meet)
        self.capacity = boxes.slot_bytes

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        flat = tensor.view(-1)
        count = len(self.ranks)
        if count > 2 and flat.nbytes > _LATENCY_BYTES:
            parts = flat.tensor_split(count)
            sizes = [part.numel() for part in parts]
            reduced = torch.empty_like(parts[self.index])
            self.reduce_scatter(reduced, flat, sizes, reduction)
            return self.all_gather(flat, reduced, sizes)
        is_large = flat.nbytes > self.capacity
        chunks = flat.split(self.capacity // flat.itemsize) if is_large else (flat,)
        for chunk in chunks:
            slots = self.slots(chunk.dtype, chunk.numel())
            slots[self.index].copy_(chunk)
            self.meet()
            combine(chunk, slots, reduction)
        return done

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        outs = out.split_with_sizes(sizes)
        largest = max(sizes)
        width = self.capacity // out.itemsize
        for start in range(0, largest, width):
            size = min(width, largest - start)
            slots = self.slots(out.dtype, size)
            mine = _window(part, start, size)
            _window(slots[self.index], 0, mine.numel()).copy_(mine)
            self.meet()
            for slot, whole in zip(slots, outs, strict=True):
                chunk = _window(whole, start, size)
                chunk.copy_(_window(slot, 0, chunk.numel()))
        return done

    def reduce_scatter(
        self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        count = len(sizes)
        outgoing = parts.split_with_sizes(sizes)
        largest = max(sizes)
        width = self.capacity // out.itemsize // count  # a slot has a section for each rank
        for start in range(0, largest, width):
            size = min(width, largest - start)
            slots = self.slots(out.dtype, count * size)
            chunks = [_window(part, start, size) for part in outgoing]
            for i, chunk in enumerate(chunks):
                if i != self.index:
                    _window(slots[self.index], i * size, chunk.numel()).copy_(chunk)
            self.meet()
            mine = chunks[self.index]
            others = (
                _window(slot, self.index * size, mine.numel())
                for i, slot in enumerate(slots)
                if i != self.index
            )
            combine(_window(out, start, size), [mine, *others], reduction)
        return done

    def all_to_all(
        self, out: torch.Tensor, parts: torch.Tensor, out_sizes: Sizes, sizes: Sizes
    ) -> Wait:
        # A slot has a header, and then a section for each peer. No rank knows what the others send
        # each other, yet all must hold equally many rounds. So the header has the size of the
        # writer's largest part.
        outs = out.view(-1).split_with_sizes(out_sizes)
        outgoing = parts.view(-1).split_with_sizes(sizes)
        outs[self.index].copy_(outgoing[self.index])
        peers = self._peers()
        header = _HEADER_BYTES // out.itemsize
        start = 0
        width = (self.capacity // out.itemsize - header) // max(len(peers), 1)
        largest = own_largest = max((sizes[peer] for peer in peers), default=0)
        while start == 0 or start < largest:
            slots = self.slots(out.dtype, self.capacity // out.itemsize)
            _header(slots[self.index]).fill_(own_largest)
            for place, peer in enumerate(peers):
                chunk = _window(outgoing[peer], start, width)
                slots[self.index].narrow(0, header + place * width, len(chunk)).copy_(chunk)
            self.meet()
            for peer in peers:
                chunk = _window(outs[peer], start, width)
                # A peer has no section for itself, so those of the later ranks move up by one.
                place = self.index - 1 if self.index > peer else self.index
                chunk.copy_(slots[peer].narrow(0, header + place * width, len(chunk)))
            largest = max(int(_header(slot)) for slot in slots)
            start = start + width
        return done


def _header(slot: torch.Tensor) -> torch.Tensor:
    return slot.view(torch.int64)[0]


def _mailboxes(group: GlooGroup, timeout: timedelta) -> Mailboxes | None:
    seconds = timeout.total_seconds()
    return Mailboxes.open(group.index, len(group.ranks), seconds, group.all_gather_object)


def _window(flat: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Returns a slice of a flat tensor, which is short or empty past its end."""
    return flat if start == 0 and size >= flat.numel() else flat[start : start + size]
