"""Where a model and its optimizers join a save or a load. A step that has only a program needs none of this."""

from collections.abc import Mapping
from typing import Any

from shardir.checkpoint.chunks import Stored
from shardir.runtime.sharded_state import ShardedState

Record = dict[str, Any]
"""What a checkpoint holds beside its tensors."""


class CheckpointHooks:
    """One object serves one call."""

    def details(self) -> dict[str, object]:
        """What the ranks must agree on before the state is read."""
        return {}

    def before_save(self, state: ShardedState, record: Record) -> ShardedState:
        """May add to the record. Returns the state to save."""
        return state

    def before_load(
        self, state: ShardedState, record: Record, tensors: Mapping[str, Stored]
    ) -> ShardedState:
        """May refuse the checkpoint. Returns the state to load into, with room for all that is wanted of it."""
        return state

    def after_load(self, record: Record | None) -> None:
        """`record` is None if only weights were loaded."""
