"""One ATen call whose tensors are refs, ordinary tensors, or both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardir.eager.live.storage import Ref, Storage, Write
from shardir.frontend.tracing.tape import flat, named, substitute
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.runtime.shards import Shards

Operand = Ref | torch.Tensor
_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})


@dataclass(frozen=True)
class OpCall:
    """An op with its arguments, in which each live tensor has been replaced by its `Ref`."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @cached_property
    def operands(self) -> list[Operand]:
        """All tensors among the arguments, in order, with lists flattened."""
        arguments = flat([*self.args, *self.kwargs.values()])
        return [item for item in arguments if isinstance(item, Operand)]

    @cached_property
    def refs(self) -> list[Ref]:
        return [operand for operand in self.operands if isinstance(operand, Ref)]

    @cached_property
    def storages(self) -> list[Storage]:
        """The storages of the refs, each once."""
        return list(dict.fromkeys(ref.storage for ref in self.refs))

    @cached_property
    def written(self) -> list[Operand]:
        """The operands that the op changes in place."""
        values = named(self.op, self.args, self.kwargs)
        names = [argument.name for argument in schema_of(self.op).arguments if argument.written]
        if schema_of(self.op).name == "native_batch_norm" and values["training"]:
            names = ["running_mean", "running_var"]  # which its schema leaves out
        return [item for item in flat([values[name] for name in names]) if item is not None]

    @cached_property
    def written_storages(self) -> list[Storage]:
        return list(dict.fromkeys(ref.storage for ref in self.written if isinstance(ref, Ref)))

    @property
    def anchor(self) -> Shards:
        """The shards on whose mesh the call runs: those that it writes, or else its first."""
        return (self.written_storages or self.storages)[0].best

    @property
    def overwrites(self) -> bool:
        """Whether what the call writes to keeps nothing of its old value."""
        return schema_of(self.op).name in _OVERWRITES and not self.refs[0].views

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype in which an operand of `dtype` takes part.

        A call that writes to a master weight widens all its operands of the parameter's dtype.
        """
        for storage in self.written_storages:
            if storage.dtype == dtype:
                return storage.precise_dtype
        return dtype

    def copy_of(self, storage: Storage) -> Shards:
        """Returns the copy that `read` starts from, with no cast."""
        return storage.copy_for(self.working_dtype(storage.dtype))

    def read(self, storage: Storage) -> Shards:
        """Returns a storage's value in its working dtype."""
        return storage.read(self.working_dtype(storage.dtype))

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns an ordinary operand in its working dtype."""
        return tensor.to(self.working_dtype(tensor.dtype))

    def run(self, replace: Callable[[Any], torch.Tensor]) -> Any:
        """Calls the op with each operand replaced."""
        args, kwargs = substitute([self.args, self.kwargs], Operand, replace)
        return self.op(*args, **kwargs)

    def commit(self, storage: Storage, value: Shards) -> None:
        """Writes the call's result to a storage, with a record that the ranks can compare."""

        def view_arguments(ref: Ref) -> list[tuple[Any, ...]]:
            return [view.args for view in ref.views]

        arguments = substitute([self.args, self.kwargs], Ref, view_arguments)
        storage.write(value, Write(schema_of(self.op).name, arguments, self.overwrites))
