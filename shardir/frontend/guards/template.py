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
    """Turns objects into templates, and makes new objects from those.

    A template is a pickle that never leaves the process. It has only references for three kinds of
    object: tensors that the program computes, objects that were there before the trace, which each
    run looks up in its own snapshot, and those that are shared anyway, such as classes.
    """

    def __init__(self) -> None:
        self.computed: list[torch.Tensor] = []
        """The traced tensors inside the objects. The program must return them."""
        self.shared: list[Any] = []
        """The objects that every run uses as they are, and the symbolic numbers that it
        evaluates.
        """

    def dump(
        self, item: object, earlier: Mapping[int, int | None], original_of: Callable[[Any], Any]
    ) -> bytes:
        """Returns a template of `item`.

        `earlier` has the position in a snapshot of each earlier object, by its `id`, or None to
        keep the object itself. `original_of` gives the tensor that a proxy stands for, None for a
        tensor that the program computes, and any other tensor as it is.
        """

        def reference(part: Any) -> tuple[str, int] | None:
            if isinstance(part, torch.Tensor):
                original = original_of(part)
                if original is None:
                    return "computed", _place_in(self.computed, part)
                if original is not part:
                    return reference(original)
            if isinstance(part, SYMBOLIC_TYPES):  # a size or a counter, which each step works out
                return "shared", _place_in(self.shared, from_torch(part))
            if (position := earlier.get(id(part))) is not None:
                return "earlier", position
            is_shared = id(part) in earlier or isinstance(part, _SHARED)
            return ("shared", _place_in(self.shared, part)) if is_shared else None

        class Writer(pickle.Pickler):
            """Writes a reference in place of each object that has one."""

            def persistent_id(self, obj: Any) -> Any:
                if type(obj) is dict and id(obj) not in earlier:
                    # Each rank may have filled it in another order, so number its tensors by key.
                    for tensor in _tensors_by_key(obj, {id(obj)}):
                        reference(tensor)
                return reference(obj)

        buffer = io.BytesIO()
        Writer(buffer).dump(item)
        return buffer.getvalue()

    def load(
        self, data: bytes, computed: Sequence[torch.Tensor], earlier: Sequence[Any], symbols: Values
    ) -> Any:
        """Makes an object from a template, with one run's tensors, objects and numbers."""
        pairs = zip(computed, self.computed, strict=True)
        # A program leaves all results on its device, even one that the model moved with `y.cpu()`.
        computed = [x.cpu() if traced.is_cpu and x.is_cuda else x for x, traced in pairs]
        sources = {"computed": computed, "earlier": earlier, "shared": self.shared}
        return _Reader(data, sources, symbols).load()


class _Reader(pickle.Unpickler):
    """Loads a template, and looks up each reference in the source that it names."""

    def __init__(self, data: bytes, sources: Mapping[str, Sequence[Any]], symbols: Values) -> None:
        super().__init__(io.BytesIO(data))
        self._sources = sources
        self._symbols = symbols

    def persistent_load(self, pid: Any) -> Any:
        source, index = pid
        found = self._sources[source][index]
        return evaluate(found, self._symbols) if isinstance(found, Symbolic) else found


def _tensors_by_key(table: dict[Any, Any], seen: set[int]) -> Iterator[torch.Tensor]:
    """Yields the tensors in a dict and the containers inside it. Text keys are taken sorted."""
    keys = sorted(table) if all(type(key) is str for key in table) else table
    for key in keys:
        value = table[key]
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (dict, list, tuple) and id(value) not in seen:
            seen.add(id(value))
            inner = value if type(value) is dict else dict(enumerate(value))
            yield from _tensors_by_key(inner, seen)


def _place_in(items: list[Any], item: Any) -> int:
    """Returns the index of this very object in `items`, and appends it if it is new."""
    if not any(other is item for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if other is item)
