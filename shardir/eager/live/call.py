"""One ATen call whose tensors are refs, ordinary tensors, or both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardir.eager.live.storage import Ref, Storage, Write
from shardir.frontend.tracing.tape import flat, named, substitute
from shardir.interop.private.tracing import OpOverload, schema_of
from shardir.runtime.shards import Shards

Operand = Ref | torch.Tensor
_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})


@dataclass(frozen=True)
class LiveCall:
    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @cached_property
    def operands(self) -> list[Operand]:
        return [
            item for item in flat([*self.args, *self.kwargs.values()]) if isinstance(item, Operand)
        ]

    @cached_property
    def refs(self) -> list[Ref]:
        return [operand for operand in self.operands if isinstance(operand, Ref)]

    @cached_property
    def storages(self) -> list[Storage]:
        return list(dict.fromkeys(ref.storage for ref in self.refs))

    @cached_property
    def written(self) -> list[Operand]:
        values = named(self.op, self.args, self.kwargs)
        names = [argument.name for argument in schema_of(self.op).arguments if argument.written]
        if (
            schema_of(self.op).name == "native_batch_norm" and values["training"]
        ):  # its schema leaves these out
            names = ["running_mean", "running_var"]
        return [item for item in flat([values[name] for name in names]) if item is not None]

    @cached_property
    def written_storages(self) -> list[Storage]:
        return list(dict.fromkeys(ref.storage for ref in self.written if isinstance(ref, Ref)))

    @property
    def anchor(self) -> Shards:
        """Where the call runs: on the mesh of what it writes, or else of its first live operand."""
        return (self.written_storages or self.storages)[0].best

    @property
    def overwrites(self) -> bool:
        """Whether what the call writes to keeps nothing of its old value."""
        return schema_of(self.op).name in _OVERWRITES and not self.refs[0].views

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """A call that writes to a master weight widens all its operands of the parameter's dtype."""
        return next(
            (storage.precise_dtype for storage in self.written_storages if storage.dtype == dtype),
            dtype,
        )

    def copy_of(self, storage: Storage) -> Shards:
        """The copy that `read` starts from."""
        return storage.copy_for(self.working_dtype(storage.dtype))

    def read(self, storage: Storage) -> Shards:
        return storage.read(self.working_dtype(storage.dtype))

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.working_dtype(tensor.dtype))

    def run(self, replace: Callable[[Any], torch.Tensor]) -> Any:
        """Calls the op with each operand replaced."""
        args, kwargs = substitute([self.args, self.kwargs], Operand, replace)
        return self.op(*args, **kwargs)

    def commit(self, storage: Storage, value: Shards) -> None:
        name = schema_of(self.op).name
        arguments = substitute(
            [self.args, self.kwargs], Ref, lambda ref: [view.args for view in ref.views]
        )
        storage.write(value, Write(name, arguments, self.overwrites))
