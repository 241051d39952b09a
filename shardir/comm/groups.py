"""The collectives of one `torch.distributed` process group, as its backend provides them.

NCCL uses these as they are. `transports/` has faster forms for CPUs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from shardir.backend.collectives.interface import Sizes, Wait
from shardir.dialects.dist.layout import Reduction
from shardir.support.errors import ShardirError

P = ParamSpec("P")
T = TypeVar("T")

UNKNOWN_COUNT = -1
"""In place of a count of collectives: some operation may be half done."""

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_REDUCIBLE = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int32,
    torch.int64,
}

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class PeerError(ShardirError):
    """Another rank has died, failed or stayed silent."""


def raises_peer_error(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function so that it raises `PeerError` when a peer is lost.

    gloo raises a plain `RuntimeError` then, and pipes an `OSError`. NCCL's errors give their own
    reasons.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise PeerError(
                f"another rank has died, or did not answer within the timeout ({reason})"
            ) from error

    return wrapper


@dataclass
class Activity:
    """What this rank has started, in any group, since the ranks last met.

    After a failure, the ranks compare it to learn whether their groups can still be used.
    """

    collectives: int = 0
    messages: int = 0

    def reset(self) -> None:
        self.collectives = self.messages = 0

    def comparable_count(self) -> int:
        """Returns the number of collectives started, or `UNKNOWN_COUNT` after any message.

        If all ranks have started equally many, each of those ends by itself. Counts cannot show
        that every send has found its receive.
        """
        return UNKNOWN_COUNT if self.messages else self.collectives


class NativeGroup:
    """A `CommGroup` that runs the backend's own collectives.

    Uneven parts go as they are, with no padding. `ranks` are the members' ranks in the job, and
    `index` is this rank's position among them.
    """

    pack_limit = 8 << 20

    def __init__(
        self, handle: dist.ProcessGroup, ranks: tuple[int, ...], rank: int, activity: Activity
    ) -> None:
        self.handle = handle
        self.ranks = ranks
        self.index = ranks.index(rank)
        self.activity = activity
        self._sending: dict[int, Wait] = {}

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        wide = _reducible(tensor)
        wait = self._collective(dist.all_reduce, wide, _OPS[reduction])
        return _narrowing(wait, wide, tensor)

    def broadcast(self, tensor: torch.Tensor, root: int) -> Wait:
        return self._collective(dist.broadcast, _bytes(tensor), root)

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        if min(sizes) == max(sizes):
            return self._collective(_all_gather, _bytes(out), _bytes(part))
        pieces = [_bytes(piece) for piece in out.split_with_sizes(sizes)]
        return self._collective(dist.all_gather, pieces, _bytes(part))

    def reduce_scatter(
        self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        if out.is_complex():  # NCCL has no complex type, and only sums are taken of one
            doubled = [2 * size for size in sizes]
            return self.reduce_scatter(_reals(out), _reals(parts), doubled, reduction)
        wide = _reducible(out)
        parts = _reducible(parts)
        if min(sizes) == max(sizes):
            wait = self._collective(_reduce_scatter, wide, parts, _OPS[reduction])
        else:
            pieces = list(parts.split_with_sizes(sizes))
            wait = self._collective(dist.reduce_scatter, wide, pieces, _OPS[reduction])
        return _narrowing(wait, wide, out)

    def all_to_all(
        self, out: torch.Tensor, parts: torch.Tensor, out_sizes: Sizes, sizes: Sizes
    ) -> Wait:
        taken = [size * out.element_size() for size in out_sizes]
        given = [size * out.element_size() for size in sizes]
        return self._collective(dist.all_to_all_single, _bytes(out), _bytes(parts), taken, given)

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * len(self.ranks)
        dist.all_gather_object(values, value, self.handle)
        return values

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        """Starts a message, which is in flight until the next one to that peer, or `flush`."""
        # Waiting for the message before bounds the memory in flight, and is weaker than having
        # blocked on it.
        if earlier := self._sending.pop(peer, None):
            earlier()
        self._sending[peer] = self._message(dist.isend, _bytes(tensor), peer, self.handle)

    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        return self._message(dist.irecv, _bytes(tensor), peer, self.handle)

    def flush(self) -> None:
        """Waits for every send."""
        while self._sending:
            _, wait = self._sending.popitem()
            wait()

    def abort(self) -> None:
        """Ends every operation of this group, without waiting for another rank."""
        self.handle.abort()

    def reconnect(self, handle: dist.ProcessGroup) -> None:
        """Carries on with a new process group of the same ranks, after an `abort`."""
        self.handle = handle
        self._sending.clear()

    def _collective(self, function: Callable[..., Any], *arguments: object) -> Wait:
        self.activity.collectives += 1
        return self._start(function, *arguments, self.handle, async_op=True)

    def _message(self, function: Callable[..., Any], *arguments: object) -> Wait:
        self.activity.messages += 1
        return self._start(function, *arguments)

    def _start(self, function: Callable[..., Any], *arguments: object, **options: object) -> Wait:
        return function(*arguments, **options).wait


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a flat view of a tensor's bytes, since no backend can move every dtype."""
    if tensor.numel() > 1:
        return tensor.view(-1).view(torch.uint8)
    # A lone element may have any stride, which `view` would refuse.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _reals(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).view(-1)


def _reducible(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor, or a wider copy if some backend cannot reduce its dtype."""
    if tensor.dtype in _REDUCIBLE or tensor.is_complex():
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)


def _narrowing(wait: Wait, wide: torch.Tensor, tensor: torch.Tensor) -> Wait:
    """Returns a wait that also copies the result from `wide` back into `tensor`."""
    return wait if wide is tensor else lambda: (wait(), tensor.copy_(wide))
