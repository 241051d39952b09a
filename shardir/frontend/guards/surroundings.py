"""All that one trace has to do with the Python state around it."""

from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from shardir.errors import ShardirError
from shardir.frontend.guards.effects import Effects
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.guards.watch import Watch

_UNTRACEABLE_READS = frozenset({"tolist", "numpy"})
"""These give an ordinary tensor's values to Python without passing the dispatcher."""
_MAX_READ = 1 << 12


@dataclass
class Surroundings:
    scope: Scope
    snapshot: Snapshot
    """The state as it was before the trace."""
    effects: Effects
    maybe_read: list[torch.Tensor]
    """Tensors whose values Python may have read in a way that the recorder cannot see."""

    @contextmanager
    def effects_applied(self) -> Generator[None]:
        """Python state as it would be after one step, with zeros for the tensors that the step computes."""
        zeros = [torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) for tensor in self.effects.computed]
        self.effects.apply(self.snapshot, zeros)
        try:
            yield
        finally:
            self.snapshot.walk.restore()

    def holds_again(self) -> bool:
        """Whether Python state is now like that before the trace."""
        return Snapshot(self.snapshot.roots, self.scope).key == self.snapshot.key


def surroundings_of(watch: Watch, original_of: Callable[[Any], Any], model_tensors: Collection[int]) -> Surroundings:
    """Undoes what the watched code changed. `model_tensors` has the `id` of each parameter and buffer."""
    changes = watch.changes()
    watch.walk.restore()
    if iterator := watch.iterator_in_use():
        raise ShardirError(
            f"the forward pass takes values from the iterator {iterator}, but a trace can neither undo that nor "
            "repeat it; call next() in the loop, and pass the value in the batch or set it as an attribute"
        )
    watch.walk.learn(key for _, contents in changes for key in contents if type(key) is str)
    snapshot = Snapshot(watch.roots, watch.scope)
    candidates = snapshot.walk.objects if watch.users_names & _UNTRACEABLE_READS else ()
    maybe_read = [tensor for tensor in _small_tensors(candidates) if id(tensor) not in model_tensors]
    return Surroundings(watch.scope, snapshot, Effects(changes, snapshot, original_of), maybe_read)


def _small_tensors(objects: Iterable[Any]) -> list[torch.Tensor]:
    return [item for item in objects if type(item) is torch.Tensor and item.numel() <= _MAX_READ and not item.is_meta]
