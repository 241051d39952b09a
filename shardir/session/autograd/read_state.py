"""Noticing what the loop changes between a call and `backward()`, of what the call has read."""

import math
from collections.abc import Collection, Generator
from contextlib import ExitStack, contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.blocks.repetition import states_named_by, twins_of
from shardir.dialects.blocks.stacks import Relay, stacks_of
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import body_ops
from shardir.dialects.settings import options_of
from shardir.eager.live.tensor import version_of
from shardir.eager.state.bindings import Bindings
from shardir.frontend.tracing.sources import error_here
from shardir.runtime.shards import Shards
from shardir.session.model_session import Prepared
from shardir.support.errors import ShardirError

MAX_KEPT_ELEMENTS = 1 << 20
"""The largest buffer that a call keeps a copy of while it awaits its backward pass."""


class ReadState:
    """The versions of a call's weights, buffers and outside tensors, and copies of small buffers.

    It leaves out what the program writes, which `Executable` keeps.
    """

    def __init__(self, bindings: Bindings, prepared: Prepared, trained: Collection[str]) -> None:
        self._bindings = bindings
        self._module = prepared.executable.module
        self._trained = trained
        captured = prepared.selection.captured
        outside = [version_of(tensor) for tensor in captured if not tensor.is_inference()]
        self._outside = [(version, version()) for version in outside]

        entries = bindings.state.entries
        read = prepared.executable.used - prepared.executable.written
        names = [name for name in sorted(read & entries.keys()) if entries[name].of is None]
        self._versions = {
            name: (own, own.version) for name in names if (own := bindings.storage(name))
        }
        self._buffers = [name for name in self._versions if entries[name].role == "buffer"]
        self._kept: dict[str, Shards] = {}
        for name in self._buffers:
            storage, _ = self._versions[name]
            if math.prod(storage.shape) <= MAX_KEPT_ELEMENTS:
                self._kept[name] = storage.best.clone()

    def spoils_paused_run(self) -> bool:
        """Returns whether a paused program would go on to read other values than eager PyTorch.

        It may read a buffer or an outside tensor itself where the model has cloned it.
        """
        if self._has_outside_changed():
            return True
        changed = [name for name in self._changed() if not self._is_seen_as_in_eager(name)]
        still_read = _read_after_yield(self._module) if changed else ()
        return any(name in self._buffers or name in still_read for name in changed)

    @contextmanager
    def as_it_was(self) -> Generator[None]:
        """Gives changed buffers their old values for the block. Raises if more has changed."""
        if self._has_outside_changed():
            raise _changed_error("a tensor outside the model that it reads")
        with ExitStack() as stack:
            for name in self._changed():
                storage = self._bindings.storage(name) if name in self._kept else None
                if storage is None:
                    raise _changed_error(repr(name))
                stack.callback(_overwrite, storage.copies, storage.best.clone())
                _overwrite(storage.copies, self._kept[name])
            yield

    def _has_outside_changed(self) -> bool:
        return any(version() != before for version, before in self._outside)

    def _changed(self) -> list[str]:
        """Returns the states that the program loads, and that were written or replaced since."""
        changed = [
            name
            for name, (storage, version) in self._versions.items()
            if storage.version != version or self._is_replaced(name)
        ]
        if not changed:
            return []
        read = set(states_named_by(self._module, LoadOp))
        return [name for name in changed if name in read]

    def _is_replaced(self, name: str) -> bool:
        return self._bindings.storage(name, narrowed=True) is not self._versions[name][0]

    def _is_seen_as_in_eager(self, name: str) -> bool:
        """Returns whether eager PyTorch's backward pass would read the changed value too.

        A write to a trained weight that autograd lets pass went through `.data`, and is seen there.
        """
        options = options_of(self._module)
        may_recompute = bool(options.recompute or options.tiles or options.memory_limit)
        return name in self._trained and not may_recompute and not self._is_replaced(name)


def _read_after_yield(module: ModuleOp) -> set[str]:
    """Returns the states that the backward pass reads, as they are or through views and casts."""
    sources: dict[SSAValue, list[str]] = {}
    read: set[str] = set()
    has_yielded = False
    for op in body_ops(module):
        names = [name for operand in op.operands for name in sources.get(operand, ())]
        if isinstance(op, LoadOp):
            sources[op.results[0]] = [op.symbol]
        elif has_yielded:
            read.update(names)
        elif names and (len(op.operands) == 1 or isinstance(op, Relay)):
            sources.update(dict.fromkeys(op.results, names))
        has_yielded |= isinstance(op, YieldOp)
    stacks = stacks_of(module)
    return {twin for name in read for twin in twins_of(stacks, name)}


def _overwrite(copies: Collection[Shards], value: Shards) -> None:
    for copy in copies:
        copy.copy_(value)


def _changed_error(what: str) -> ShardirError:
    return error_here(
        f"{what} has changed since the forward pass, and this backward pass needs the value that "
        "it had; change it after backward()"
    )
