"""All that one trace has to do with the Python state around it."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from shardir.frontend.guards.effects import Effects
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.guards.watch import Watch


@dataclass
class Surroundings:
    """What a finished trace has read from Python state and written to it. Its guard keeps this."""

    scope: Scope
    snapshot: Snapshot
    """The state as it was before the trace."""
    effects: Effects
    gap: Gap | None
    """Why the trace holds for one step only, if it does."""

    @contextmanager
    def effects_applied(self) -> Generator[None]:
        """Makes Python state as it would be after one step, with zeros for computed tensors."""
        zeros = [
            torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            for tensor in self.effects.computed
        ]
        self.effects.apply(self.snapshot, zeros)
        try:
            yield
        finally:
            self.snapshot.walk.restore()

    def holds_again(self) -> bool:
        """Returns whether Python state is now like that before the trace."""
        return Snapshot(self.snapshot.roots, self.scope).key == self.snapshot.key


def surroundings_of(watch: Watch, original_of: Callable[[Any], Any]) -> Surroundings:
    """Undoes what the watched code has changed, and returns what it has read and written.

    `original_of` is as for `Templates.dump`.
    """
    changes = watch.changes()
    watch.walk.restore()
    watch.include(changes)
    scope = watch.scope
    snapshot = Snapshot(watch.roots, scope)
    effects = Effects(changes, snapshot, original_of)
    return Surroundings(scope, snapshot, effects, watch.gap(changes))
