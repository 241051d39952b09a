"""Passes tensors one place along a ring of ranks, for `dist.shift`."""

from torch import Tensor

from shardir.backend.collectives.interface import Comm, CommGroup
from shardir.backend.collectives.transfers import Pending


def start_shift(
    comm: Comm, group: CommGroup, source: int, target: int, *tensors: Tensor
) -> Pending:
    """Sends `tensors` to the rank `target`, and receives ones of the same shapes from `source`.

    It is an all-to-all with one peer each way, in which sends and receives cannot block each other.
    """
    sizes = [tensor.numel() for tensor in tensors]
    shapes = [tensor.shape for tensor in tensors]
    total = sum(sizes)
    outgoing = tensors[0].new_empty(total)
    incoming = tensors[0].new_empty(total)
    for part, tensor in zip(outgoing.split_with_sizes(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    comm.sent += outgoing.nbytes
    taken = [total if rank == source else 0 for rank in group.ranks]
    given = [total if rank == target else 0 for rank in group.ranks]
    wait = group.all_to_all(incoming, outgoing, taken, given)

    def finish() -> list[Tensor]:
        wait()
        return list(map(Tensor.view, incoming.split_with_sizes(sizes), shapes))

    return finish
