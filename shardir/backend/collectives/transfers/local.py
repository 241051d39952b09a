"""The changes of layout that need no communication."""

from __future__ import annotations

from shardir.backend.collectives.packing import Tensors
from shardir.backend.collectives.piece_index import PieceIndex, index_of
from shardir.backend.collectives.shards import identity_of
from shardir.backend.collectives.transfers.base import Pending, Transfer
from shardir.passes.resharding import Collective
from shardir.passes.resharding.pieces import shared


class Slice(Transfer):
    """Keeps the part of each shard that this rank's new one covers. The results may be views."""

    def prepare(self) -> None:
        found = (
            shared(each.source, self.coords, each.target, self.coords) for each in self.collectives
        )
        self.indices = [piece and index_of(piece) for piece in found]

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts = zip(tensors, self.indices, self.shapes, strict=True)
        results = [
            index.read(tensor) if index else tensor.new_empty(shape)
            for tensor, index, shape in parts
        ]
        return lambda: results


class ToPartial(Transfer):
    """Makes each shard a term of a reduction, with the reduction's identity all around it.

    A result may be its operand.
    """

    def prepare(self) -> None:
        self.indices = [self._place_of_shard(each) for each in self.collectives]

    def _place_of_shard(self, each: Collective) -> PieceIndex | None:
        """Returns where the operand lies in the result, or None if it must be left out."""
        copy_axes = set(each.source.replica_axes).intersection(each.target.partial)
        is_copy = any(self.coords[axis.name] for axis in copy_axes)
        if is_copy and each.target.reduction == "sum":  # only the first copy may count
            return None
        piece = shared(each.target, self.coords, each.source, self.coords)
        return piece and index_of(piece)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        results = list(tensors)
        for i, (each, index) in enumerate(zip(self.collectives, self.indices, strict=True)):
            if not (index and index.is_all):
                identity = identity_of(each.target.reduction, self.dtype)
                results[i] = tensors[i].new_full(self.shapes[i], identity)
                if index:
                    index.write(results[i], tensors[i])
        return lambda: results
