"""Moves a tensor from one slice of the mesh to another, as between pipeline stages.

Both sides go through their peers in ascending order, so that no cycle of them can block.
"""

from __future__ import annotations

from shardir.backend.collectives.packing import Packing, Tensors
from shardir.backend.collectives.piece_index import index_of
from shardir.backend.collectives.transfers.base import Pending, Transfer, unpacked_after
from shardir.passes.resharding.pieces import pieces


class Send(Transfer):
    """Sends each peer its piece of the operand. The result is an empty token.

    The program does not wait for the send to end, so it must not overwrite the operand.
    """

    def prepare(self) -> None:
        found = pieces(self.source, self.target, self.axes, self.coords)
        self.indices = {peer: index_of(piece) for peer, piece in found.items() if piece}

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        for peer, index in self.indices.items():
            part = index.read(tensors[0]).contiguous()
            self.comm.sent += part.nbytes
            self.comm.send(part, peer)
        token = tensors[0].new_empty(0)
        return lambda: [token]


class Recv(Transfer):
    """Receives this rank's shard, in pieces. The operand only shows the dtype and the device."""

    def prepare(self) -> None:
        found = pieces(self.target, self.source, self.axes, self.coords)
        self.peers = list(found)
        self.incoming = Packing(self.shapes, [list(found.values())])

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        buffer = tensors[0].new_empty(self.incoming.total)
        parts = zip(self.peers, buffer.split_with_sizes(self.incoming.sizes), strict=True)
        waits = [self.comm.recv(part, peer) for peer, part in parts if part.numel()]
        return unpacked_after(lambda: [wait() for wait in waits], self.incoming, buffer, None)
