"""What a forward pass writes to Python objects, kept so that each step can write the same."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch

from shardir.dialects.sizes import Symbolic, Values, evaluate
from shardir.errors import ShardirError
from shardir.frontend.guards.holders import ABSENT, Contents, Holder
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.guards.walk import Held, Path
from shardir.interop.private import modules
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch

_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, torch.Tensor, type(ABSENT))


class Effects:
    """The new values are kept as a pickle, which never leaves the process, so that each step gets objects of its own.

    The pickle leaves out three kinds of object: tensors that the step computes, objects that were there before the
    trace, which each step looks up in its own snapshot, and those that are shared anyway, such as classes.
    """

    def __init__(
        self, changes: Sequence[tuple[Held, Contents]], before: Snapshot, original_of: Callable[[Any], Any]
    ) -> None:
        """`original_of` gives the object that a proxy stands for, None for a tensor that the trace made, and any
        other object as it is.
        """
        self.computed: list[torch.Tensor] = []
        """The traced tensors that were stored. The program must return them."""
        self.places: list[str] = []
        self._shared: list[Any] = []
        self._writes: list[tuple[int, bytes]] = []
        for held, contents in changes:
            for key, value in contents.items():
                if key not in modules.CACHES:
                    self.places.append(str(Path(held.path, key if _is_name(key) else None)))
                    self._writes.append(
                        (_position(held.holder, key, before), self._dump((key, value), before, original_of))
                    )

    def __bool__(self) -> bool:
        return bool(self._writes)

    def apply(self, now: Snapshot, computed: Sequence[torch.Tensor], symbols: Values | None = None) -> None:
        """`now` has the key of the snapshot from before the trace."""
        sources = {"computed": computed, "earlier": now.walk.objects, "shared": self._shared}

        class Reader(pickle.Unpickler):
            def persistent_load(self, pid: Any) -> Any:
                found = sources[pid[0]][pid[1]]
                return evaluate(found, symbols or {}) if isinstance(found, Symbolic) else found

        changes: dict[int, Contents] = {}
        for position, data in self._writes:
            key, value = Reader(io.BytesIO(data)).load()
            changes.setdefault(position, {})[key] = value
        for position, contents in changes.items():
            now.walk.held[position].holder.change(contents)

    def _dump(self, item: object, before: Snapshot, original_of: Callable[[Any], Any]) -> bytes:
        def reference(part: Any) -> tuple[str, int] | None:
            if isinstance(part, torch.Tensor) and (original := original_of(part)) is not part:
                return ("computed", _place_in(self.computed, part)) if original is None else reference(original)
            if isinstance(part, SYMBOLIC_TYPES):  # a size or a counter, whose value each step works out
                return "shared", _place_in(self._shared, from_torch(part))
            if id(part) in before.walk.index:
                return "earlier", before.walk.index[id(part)]
            return ("shared", _place_in(self._shared, part)) if isinstance(part, _SHARED) else None

        class Writer(pickle.Pickler):
            def persistent_id(self, obj: Any) -> Any:
                return reference(obj)

        try:
            Writer(buffer := io.BytesIO()).dump(item)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ShardirError(
                f"the forward pass stores an object in {self.places[-1]} that a compiled step cannot make again "
                f"({error}); make it before the step"
            ) from None
        return buffer.getvalue()


def _position(holder: Holder, key: object, snapshot: Snapshot) -> int:
    """Where a snapshot has the holder of the same object. A namespace may have several, for different names."""
    for position, (other, _, _) in enumerate(snapshot.walk.held):
        if other.target is holder.target and type(other) is type(holder) and key in getattr(other, "names", (key,)):
            return position
    raise AssertionError("a snapshot reaches all that the watch with its scope did")


def _place_in(items: list[Any], item: Any) -> int:
    if not any(other is item for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if other is item)


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key != "cell_contents"
