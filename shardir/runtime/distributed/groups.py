"""The collectives of a `torch.distributed` process group, each in the form that suits its backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from shardir.backend.comm.interface import Sizes, Wait, done
from shardir.backend.comm.shards import COMBINE
from shardir.dialects.dist.layout import Reduction
from shardir.errors import ShardirError

P = ParamSpec("P")
T = TypeVar("T")

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_REDUCIBLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64}

# torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def reporting(function: Callable[P, T]) -> Callable[P, T]:
    """Backends report a dead or silent peer as a plain `RuntimeError`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise ShardirError(f"another rank has died, or did not answer within the timeout ({reason})") from error

    return wrapper


class NativeGroup:
    """The backend's own collectives, which are NCCL's best. Uneven parts go as they are, with no padding."""

    pack_limit = 8 << 20

    def __init__(self, handle: dist.ProcessGroup, ranks: tuple[int, ...], rank: int) -> None:
        self.handle, self.ranks, self.index = handle, ranks, ranks.index(rank)

    @reporting
    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        wide = _reducible(tensor)
        return _narrowing(_waiter(dist.all_reduce(wide, _OPS[reduction], self.handle, async_op=True)), wide, tensor)

    @reporting
    def broadcast(self, tensor: torch.Tensor, root: int) -> Wait:
        return _waiter(dist.broadcast(_bytes(tensor), root, self.handle, async_op=True))

    @reporting
    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        if min(sizes) == max(sizes):
            return _waiter(_all_gather(_bytes(out), _bytes(part), self.handle, async_op=True))
        outs = [_bytes(piece) for piece in out.split_with_sizes(sizes)]
        return _waiter(dist.all_gather(outs, _bytes(part), self.handle, async_op=True))

    @reporting
    def reduce_scatter(self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction) -> Wait:
        wide, parts = _reducible(out), _reducible(parts)
        if min(sizes) == max(sizes):
            work = _reduce_scatter(wide, parts, _OPS[reduction], self.handle, async_op=True)
        else:
            pieces = list(parts.split_with_sizes(sizes))
            work = dist.reduce_scatter(wide, pieces, _OPS[reduction], self.handle, async_op=True)
        return _narrowing(_waiter(work), wide, out)

    @reporting
    def all_to_all(self, out: torch.Tensor, parts: torch.Tensor, out_sizes: Sizes, sizes: Sizes) -> Wait:
        taken, given = ([size * out.element_size() for size in side] for side in (out_sizes, sizes))
        return _waiter(dist.all_to_all_single(_bytes(out), _bytes(parts), taken, given, self.handle, async_op=True))

    @reporting
    def send(self, tensor: torch.Tensor, peer: int) -> Wait:
        return _waiter(dist.isend(_bytes(tensor), peer, self.handle))

    @reporting
    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        return _waiter(dist.irecv(_bytes(tensor), peer, self.handle))


class GlooGroup(NativeGroup):
    """gloo's gather copies twice and its reduce-scatter reduces everything, so these go straight between the ranks."""

    pack_limit = 1 << 20
    _TAG = 1
    """Keeps these messages apart from those between stages."""

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        if len(self.ranks) != 2 or tensor.nbytes > self.pack_limit:
            return super().all_reduce(tensor, reduction)
        # One exchange takes half the hops of a ring, and both ranks get the same bits.
        other, sizes = torch.empty_like(tensor), [0 if i == self.index else tensor.numel() for i in range(2)]
        wait = self.all_to_all(other, tensor, sizes, sizes)
        return lambda: (wait(), COMBINE[reduction](tensor, other, out=tensor))

    @reporting
    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        outs = out.split_with_sizes(sizes)
        wait = self._exchange(outs, [part] * len(outs))
        outs[self.index].copy_(part)
        return wait

    @reporting
    def reduce_scatter(self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction) -> Wait:
        outgoing, first = parts.split_with_sizes(sizes), int(self.index == 0)
        terms = [
            out if i == first else part if i == self.index else torch.empty_like(out) for i, part in enumerate(outgoing)
        ]
        wait = self._exchange(terms, outgoing)
        return lambda: (wait(), combine(out, [out, *terms[:first], *terms[first + 1 :]], reduction))

    def _exchange(self, incoming: Sequence[torch.Tensor], outgoing: Sequence[torch.Tensor]) -> Wait:
        peers = [i for i in range(len(self.ranks)) if i != self.index]
        works = [self.handle.recv([incoming[i]], i, self._TAG) for i in peers if incoming[i].numel()]
        return _waiter(*works, *(self.handle.send([outgoing[i]], i, self._TAG) for i in peers if outgoing[i].numel()))


def combine(out: torch.Tensor, terms: Sequence[torch.Tensor], reduction: Reduction) -> None:
    """Reduces two or more terms in their order. `out` may be one of the first two."""
    COMBINE[reduction](terms[0], terms[1], out=out)
    for term in terms[2:]:
        COMBINE[reduction](out, term, out=out)


def _waiter(*works: Any) -> Wait:
    return functools.partial(_wait_all, works) if works else done


@reporting
def _wait_all(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """No backend knows every dtype, and moving data needs none."""
    return (
        tensor.view(-1).view(torch.uint8)
        if tensor.numel() > 1
        else tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    )


def _reducible(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in _REDUCIBLE or tensor.is_complex():
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)


def _narrowing(wait: Wait, wide: torch.Tensor, tensor: torch.Tensor) -> Wait:
    return wait if wide is tensor else lambda: (wait(), tensor.copy_(wide))
