"""The points at which a model and its optimizers join a save or a load."""

from collections.abc import Mapping
from typing import Any

from shardir.checkpoint.chunks import Stored
from shardir.runtime.sharded_state import ShardedState

Record = dict[str, Any]
"""What a checkpoint holds beside its tensors."""


class CheckpointHooks:
    """Hooks that do nothing, for a step that has only a program. `LiveHooks` overrides them.

    One object serves one save or load.
    """

    def details(self) -> dict[str, object]:
        """Returns what the ranks must agree on before the state is read."""
        return {}

    def before_save(self, state: ShardedState, record: Record) -> ShardedState:
        """Returns the state to save. It may add to the record."""
        return state

    def before_load(
        self, state: ShardedState, record: Record, tensors: Mapping[str, Stored]
    ) -> ShardedState:
        """Returns the state to load into, with room for all that is wanted of the checkpoint.

        It may refuse the checkpoint by raising.
        """
        return state

    def vet_weights(self, tensors: Mapping[str, Stored], source: str) -> None:
        """Raises if the model cannot use these tensors, although their names and shapes fit."""

    def after_load(self, record: Record | None) -> None:
        """Is called once the tensors are in place. `record` is None if only weights came."""
