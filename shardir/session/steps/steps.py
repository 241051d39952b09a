"""Turning each call of a `shardir.Step` into a request to its session."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch

from shardir.checkpoint.hooks import CheckpointHooks
from shardir.runtime.executable import Executable
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.signature import Binding, Results
from shardir.session.agreement import batch_details
from shardir.session.local.batch import LocalBatch
from shardir.session.local.padding import Padding
from shardir.session.packing.forms import form_for
from shardir.session.packing.savings import Savings
from shardir.session.request import Choice, Details, Request
from shardir.session.session import Session
from shardir.session.traces.source import Mode


class Steps(ABC):
    """Runs training steps and evaluations. A subclass chooses the program for each."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.savings = Savings()
        """What the steps have skipped. Evaluations do not count."""

    def run(self, batch: Any, mode: Mode, local: bool, pad: Mapping[Any, float] | None) -> Results:
        """Runs one step, or one evaluation. Collective."""
        session = self.session

        def details() -> Details:
            hyperparameters = None if mode.evaluate else session.hyperparameters
            return batch_details(batch, local, hyperparameters, mode.fn)

        def share_rows() -> LocalBatch:
            padding = Padding(pad, self._pad_token())
            signature = session.first.signature
            mesh = session.state.mesh
            return LocalBatch(batch, session.world, mesh, signature, padding, session.needed_whole)

        def choose(rows: LocalBatch | None) -> Choice[Results]:
            return self._choose(rows.template if rows else batch, rows, mode)

        name = "evaluate" if mode.evaluate else "step"
        return session.run(Request(name, batch, choose, share_rows if local else None, details))

    def checkpoint_hooks(self) -> CheckpointHooks:
        """Returns what joins one save or load, after bringing the state up to date. Collective."""
        return CheckpointHooks()

    def persistent_state(self) -> ShardedState:
        """Returns all that the ranks keep between steps."""
        return self.session.state

    def close(self) -> None:
        self.session.close()

    @abstractmethod
    def _choose(self, batch: Any, rows: LocalBatch | None, mode: Mode) -> Choice[Results]:
        """Finds the program for a `batch` of the global shapes, whose values `rows` may hold."""

    def _pad_token(self) -> int | None:
        return None

    def _execute(
        self,
        executable: Executable,
        leaves: list[torch.Tensor],
        binding: Binding,
        rows: LocalBatch | None,
        mode: Mode,
    ) -> Results:
        savings = None if mode.evaluate else self.savings
        executable, batch, binding, cut = form_for(executable, leaves, binding, rows, savings)
        hyperparameters = {} if mode.evaluate else self.session.hyperparameters.current()
        return executable.run(batch, binding, hyperparameters, cut)
