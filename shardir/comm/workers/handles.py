"""What the script holds in place of the values that stay on its workers.

A worker frees a value when the script drops its handle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from shardir.comm.workers import held
from shardir.comm.workers.wire import ByValue, Handle, Recipe
from shardir.frontend.tracing.tape import flat, named, substitute
from shardir.interop.private import subclasses
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.tracing import NO_TORCH_FUNCTION

if TYPE_CHECKING:
    from shardir.comm.workers.crew import Crew

T = TypeVar("T")


class Spread(Handle, Mapping[int, T]):
    """A value on each rank. To a function that the workers call, it has just the worker's own.

    It costs the script the same for any number of workers, until a worker's item is looked up.
    That waits for the worker, and gives a copy whose tensors are `RemoteTensor`s.
    """

    def __init__(self, crew: Crew, key: held.Key, own: T) -> None:
        self.crew = crew
        self.key = key
        self.known = {0: own}

    def __getitem__(self, rank: int) -> T:
        self.crew.roster.require_intact()
        if rank not in self.known:
            if rank not in range(self.crew.size):
                raise KeyError(rank)
            self.known[rank] = self.crew.ask(rank, partial(_item, self))
        return self.known[rank]

    def __setitem__(self, rank: int, value: T) -> None:
        if rank:
            self.crew.tell(rank, self.storing(rank, value))
        else:
            self.known[0] = value

    def storing(self, rank: int, value: T) -> Callable[[int], None]:
        """Returns the function by which a worker makes `value` its item."""
        self.known.pop(rank, None)
        if isinstance(value, RemoteTensor):
            self.known[rank] = value
        return partial(_store, self.key, value)

    def __contains__(self, rank: object) -> bool:
        return rank in range(self.crew.size)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.crew.size))

    def __len__(self) -> int:
        return self.crew.size

    def __del__(self) -> None:
        self.crew.dropped.append(self.key)

    def on_worker(self) -> Recipe:
        if self.crew.roster.end:  # the next crew's workers know nothing of it
            self.crew.roster.require_running()
        return held.by_rank, (self.key,)


class RemoteTensor(Handle, torch.Tensor):
    """A tensor on one worker. An op on it runs there, and the script waits for the results' shapes.

    With it, code that loops over the ranks' shards is right here too, if slower than `World.map`.
    """

    __torch_function__ = NO_TORCH_FUNCTION  # pyright: ignore[reportAssignmentType]
    crew: Crew
    key: held.Key

    @staticmethod
    def of(crew: Crew, key: held.Key, meta: Meta, is_on_gpu: bool) -> RemoteTensor:
        with torch.inference_mode(False):
            device = crew.device if is_on_gpu else torch.device("cpu")
            tensor = subclasses.wrapper(RemoteTensor, meta, device)
        tensor.crew = crew
        tensor.key = key
        return tensor

    @property
    def rank(self) -> int:
        return -self.key[0]

    def fetch(self) -> torch.Tensor:
        """Returns a copy in the script's process."""
        copy: Any = self.crew.ask(self.rank, partial(_by_value, self))
        return copy.to(self.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        return _dispatch(func, args, kwargs or {})

    def on_worker(self) -> Recipe:
        self.crew.roster.require_running()
        return held.value_of, (self.key,)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.fetch().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.fetch()

    def __reduce_ex__(self, protocol: Any) -> Any:  # pyright: ignore
        return self.fetch().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"RemoteTensor(size={tuple(self.shape)}, dtype={self.dtype}, rank={self.rank})"

    def __del__(self) -> None:
        self.crew.dropped.append(self.key)


def _dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an op where the tensor that it writes is, or else on its first operand's worker."""
    values = named(op, args, kwargs)
    written = [values[argument.name] for argument in schema_of(op).arguments if argument.written]
    remote = (x for x in flat([*args, *kwargs.values()]) if isinstance(x, RemoteTensor))
    home = next((x for x in flat(written) if x is not None), None) if written else next(remote)

    def at_home(tensor: RemoteTensor) -> torch.Tensor:
        return (
            tensor
            if isinstance(home, RemoteTensor) and home.rank == tensor.rank
            else tensor.fetch()
        )

    args, kwargs = substitute([args, kwargs], RemoteTensor, at_home)
    if not isinstance(home, RemoteTensor):
        return op(*args, **kwargs)
    home.crew.share_ops([] if op.namespace == "aten" else [str(op)])
    results = home.crew.ask(home.rank, partial(_call, op, args, kwargs))
    if not written or results is None:
        return results
    return tuple(written) if isinstance(results, tuple) else written[0]


def _call(op: OpOverload, args: Any, kwargs: dict[str, Any], rank: int) -> Any:
    return op(*args, **kwargs)


def _store(key: held.Key, value: object, rank: int) -> None:
    held.values[key] = value


def _item(values: Mapping[int, T], rank: int) -> T:
    return values[rank]


def _by_value(tensor: torch.Tensor, rank: int) -> ByValue:
    return ByValue(tensor)
