"""The buffers, frozen weights and outside tensors that a call has read, which the loop may change afterwards."""

import math
from collections.abc import Collection, Generator
from contextlib import ExitStack, contextmanager

from shardir.api.sharded_model import Prepared
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import body_ops
from shardir.errors import ShardirError
from shardir.runtime.live.shards import Shards
from shardir.runtime.live.tensor import version_of
from shardir.runtime.state.bindings import Bindings

MAX_KEPT_ELEMENTS = 1 << 20
"""Of one buffer. Each call that awaits its backward pass holds a copy of the smaller ones."""


class ReadState:
    """It leaves out `trained`, which autograd watches, and what the program writes, which `Executable` keeps."""

    def __init__(self, bindings: Bindings, prepared: Prepared, trained: Collection[str]) -> None:
        self._bindings, self._executable = bindings, prepared.executable
        outside = (version_of(tensor) for tensor in prepared.selection.captured if not tensor.is_inference())
        self._outside = [(version, version()) for version in outside]
        names = bindings.state.entries.keys() - self._executable.written - set(trained)
        roles = {name: bindings.state.entries[name].role for name in sorted(names)}
        names = [name for name, role in roles.items() if role in ("parameter", "buffer", "constant")]
        self._versions = {name: (own, own.version) for name in names if (own := bindings.storage(name))}
        self._buffers = [name for name in self._versions if roles[name] == "buffer"]
        small = (name for name in self._buffers if math.prod(self._versions[name][0].shape) <= MAX_KEPT_ELEMENTS)
        self._kept = {name: self._versions[name][0].best.clone() for name in small}

    def spoils_paused_run(self) -> bool:
        """A paused program may read a buffer or an outside tensor itself where the model has cloned it."""
        return self._has_outside_changed() or bool(self._changed(self._buffers))

    @contextmanager
    def as_it_was(self) -> Generator[None]:
        if self._has_outside_changed():
            raise _changed_error("a tensor outside the model that it reads")
        with ExitStack() as stack:
            for name in self._changed(self._versions):
                if name not in self._kept or (storage := self._bindings.storage(name)) is None:
                    raise _changed_error(repr(name))
                stack.callback(_overwrite, storage.copies, storage.best.clone())
                _overwrite(storage.copies, self._kept[name])
            yield

    def _has_outside_changed(self) -> bool:
        return any(version() != before for version, before in self._outside)

    def _changed(self, names: Collection[str]) -> list[str]:
        changed = [name for name in names if not self._is_same(name)]
        read = {op.symbol for op in body_ops(self._executable.module) if isinstance(op, LoadOp)} if changed else ()
        return [name for name in changed if name in read]

    def _is_same(self, name: str) -> bool:
        storage, version = self._versions[name]
        return self._bindings.storage(name, narrowed=True) is storage and storage.version == version


def _overwrite(copies: Collection[Shards], value: Shards) -> None:
    for copy in copies:
        copy.copy_(value)


def _changed_error(what: str) -> ShardirError:
    return ShardirError(
        f"{what} has changed since the forward pass, and this backward pass needs the value that it had; "
        "change it after backward()"
    )
