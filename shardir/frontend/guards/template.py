"""A Python object that a trace has made, kept so that each run can make one like it."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from shardir.dialects.sizes import Symbolic, Values, evaluate
from shardir.frontend.guards.holders import ABSENT
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch

_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, torch.Tensor, type(ABSENT))

UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


class Templates:
    """Each object is kept as a pickle, which never leaves the process.

    The pickle leaves out three kinds of object: tensors that the program computes, objects that were there before the
    trace, which each run looks up in its own snapshot, and those that are shared anyway, such as classes.
    """

    def __init__(self) -> None:
        self.computed: list[torch.Tensor] = []
        """The traced tensors inside the objects. The program must return them."""
        self.shared: list[Any] = []

    def dump(
        self, item: object, earlier: Mapping[int, int | None], original_of: Callable[[Any], Any]
    ) -> bytes:
        """`earlier` has the position in a snapshot of each earlier object, by its `id`, or None to keep the object.

        `original_of` gives the tensor that a proxy stands for, None for a tensor that the program computes, and any
        other tensor as it is.
        """

        def reference(part: Any) -> tuple[str, int] | None:
            if isinstance(part, torch.Tensor) and (original := original_of(part)) is not part:
                return (
                    ("computed", _place_in(self.computed, part))
                    if original is None
                    else reference(original)
                )
            if isinstance(
                part, SYMBOLIC_TYPES
            ):  # a size or a counter, whose value each step works out
                return "shared", _place_in(self.shared, from_torch(part))
            if (position := earlier.get(id(part))) is not None:
                return "earlier", position
            is_shared = id(part) in earlier or isinstance(part, _SHARED)
            return ("shared", _place_in(self.shared, part)) if is_shared else None

        class Writer(pickle.Pickler):
            def persistent_id(self, obj: Any) -> Any:
                if type(obj) is dict and id(obj) not in earlier:
                    for tensor in _tensors_by_key(
                        obj, {id(obj)}
                    ):  # each rank may have filled it in another order
                        reference(tensor)
                return reference(obj)

        Writer(buffer := io.BytesIO()).dump(item)
        return buffer.getvalue()

    def load(
        self, data: bytes, computed: Sequence[torch.Tensor], earlier: Sequence[Any], symbols: Values
    ) -> Any:
        pairs = zip(computed, self.computed, strict=True)
        computed = [
            x.cpu() if traced.is_cpu and x.is_cuda else x for x, traced in pairs
        ]  # as after `y.cpu()`
        return _Reader(
            data, {"computed": computed, "earlier": earlier, "shared": self.shared}, symbols
        ).load()


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, sources: Mapping[str, Sequence[Any]], symbols: Values) -> None:
        super().__init__(io.BytesIO(data))
        self._sources, self._symbols = sources, symbols

    def persistent_load(self, pid: Any) -> Any:
        found = self._sources[pid[0]][pid[1]]
        return evaluate(found, self._symbols) if isinstance(found, Symbolic) else found


def _tensors_by_key(table: dict[Any, Any], seen: set[int]) -> Iterator[torch.Tensor]:
    """Yields the tensors in a dict and in the dicts, lists and tuples inside it, with keys that are text sorted."""
    for key in sorted(table) if all(type(key) is str for key in table) else table:
        if isinstance(value := table[key], torch.Tensor):
            yield value
        elif type(value) in (dict, list, tuple) and id(value) not in seen:
            seen.add(id(value))
            yield from _tensors_by_key(
                value if type(value) is dict else dict(enumerate(value)), seen
            )


def _place_in(items: list[Any], item: Any) -> int:
    if not any(other is item for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if other is item)
