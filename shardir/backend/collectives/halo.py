"""One rank's part of a `dist.halo` or a `dist.halo_sum`."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from shardir.backend.collectives.interface import Comm, CommGroup
from shardir.backend.collectives.transfers import Pending
from shardir.dialects.dist.halo_moves import FILL, Line, Move, moves_of


class HaloExchange:
    """The moves of one line that concern one rank.

    `ranks` has the rank at each position along the line's axes. `group` is None if no move leaves
    its rank.
    """

    def __init__(
        self, line: Line, dim: int, ranks: Sequence[int], comm: Comm, group: CommGroup | None
    ) -> None:
        self._dim = dim
        self._comm = comm
        self._group = group
        own = ranks.index(comm.rank)
        peers = group.ranks if group else ()
        self._local: list[Move] = []
        self._held: dict[int, list[Move]] = {peer: [] for peer in peers}
        """By peer, the moves of indices that this rank holds into that peer's window."""
        self._read: dict[int, list[Move]] = {peer: [] for peer in peers}
        """By peer, the moves of indices that it holds into this rank's window."""
        for move in moves_of(line):
            if move.holder == move.reader == own:
                self._local.append(move)
            elif move.holder == own:
                self._held[ranks[move.reader]].append(move)
            elif move.reader == own:
                self._read[ranks[move.holder]].append(move)

    def gather(self, window: Tensor, fill: float, *sources: Tensor) -> Pending:
        """Starts to fill this rank's `window` from all ranks' shards of `sources`."""
        outgoing = [self._part(sources[m.source], m.held) for m in _in_order(self._held)]
        wait = self._exchange(window, outgoing, self._held, self._read)
        for move in self._local:
            if move.source == FILL:
                self._part(window, move.read).fill_(fill)
            else:
                self._place(window, move, self._part(sources[move.source], move.held))

        def finish() -> list[Tensor]:
            for move, part in zip(_in_order(self._read), wait(), strict=True):
                self._place(window, move, part)
            return [window]

        return finish

    def accumulate(self, total: Tensor, window: Tensor) -> Pending:
        """Starts to sum all ranks' windows into this rank's shard `total`."""
        outgoing = [self._folded(window, move) for move in _in_order(self._read)]
        wait = self._exchange(total, outgoing, self._read, self._held)
        total.zero_()
        for move in self._local:
            if move.source != FILL:
                self._part(total, move.held).add_(self._folded(window, move))

        def finish() -> list[Tensor]:
            for move, part in zip(_in_order(self._held), wait(), strict=True):
                self._part(total, move.held).add_(part)
            return [total]

        return finish

    def _exchange(
        self,
        like: Tensor,
        outgoing: Sequence[Tensor],
        sent: dict[int, list[Move]],
        received: dict[int, list[Move]],
    ) -> Pending:
        """Starts to send the parts for the moves `sent`, and to get those for the moves `received`."""
        if self._group is None:
            return list
        before = like.shape[: self._dim]
        after = like.shape[self._dim + 1 :]
        each = math.prod((*before, *after))

        def sizes(by_peer: dict[int, list[Move]]) -> list[int]:
            return [each * sum(len(move.held) for move in moves) for moves in by_peer.values()]

        def parts(buffer: Tensor, by_peer: dict[int, list[Move]]) -> list[Tensor]:
            lengths = [len(move.held) for move in _in_order(by_peer)]
            flat = buffer.split_with_sizes([each * length for length in lengths])
            return [part.view(*before, n, *after) for part, n in zip(flat, lengths, strict=True)]

        packed = like.new_empty(sum(sizes(sent)))
        incoming = like.new_empty(sum(sizes(received)))
        for place, part in zip(parts(packed, sent), outgoing, strict=True):
            place.copy_(part)
        self._comm.sent += packed.nbytes
        wait = self._group.all_to_all(incoming, packed, sizes(received), sizes(sent))

        def finish() -> list[Tensor]:
            wait()
            return parts(incoming, received)

        return finish

    def _part(self, tensor: Tensor, indices: range) -> Tensor:
        picked = slice(indices.start, indices.stop, indices.step)
        return tensor[(*[slice(None)] * self._dim, picked)]

    def _place(self, window: Tensor, move: Move, part: Tensor) -> None:
        """Copies a source's indices into a window. A single one is repeated by broadcasting."""
        self._part(window, move.read).copy_(part.flip(self._dim) if move.step < 0 else part)

    def _folded(self, window: Tensor, move: Move) -> Tensor:
        """Returns what a window adds to a move's indices of the source, in their order."""
        part = self._part(window, move.read)
        if move.step == 0:
            return part.sum(self._dim, keepdim=True, dtype=part.dtype)
        return part.flip(self._dim) if move.step < 0 else part


def _in_order(by_peer: dict[int, list[Move]]) -> Iterator[Move]:
    return (move for moves in by_peer.values() for move in moves)
