"""The sharded state on a set of ranks, and the one way to run a call on it."""

import gc
from collections.abc import Mapping
from functools import cache

import torch

from shardir.checkpoint.checkpointer import Checkpointer
from shardir.checkpoint.formats import WeightFormat
from shardir.dialects.settings import options_of
from shardir.runtime.sharded_state import listed
from shardir.runtime.weight_source import WeightSource
from shardir.session.request import Choice, Details, Request, Result, Rows
from shardir.session.same_batch import expect_same_batch
from shardir.session.starting import Started
from shardir.support.errors import ShardirError


class Session:
    """Holds what lasts from one call to the next: the ranks, their state and its checkpointer.

    This class is all that a program without a model needs. `ModelSession` adds the model.
    """

    def __init__(self, started: Started, weight_format: WeightFormat | None = None) -> None:
        self.first = started.executable
        """The program that has started the state."""
        self.world = self.first.world
        self.state = started.state
        self.hyperparameters = started.hyperparameters
        streams = [env.rng for env in self.first.envs.values()]
        is_exact = options_of(self.first.module).rng == "exact"
        self.checkpointer = Checkpointer(
            self.state, self.world, self.hyperparameters, streams, is_exact, weight_format
        )
        self.needed_whole: set[tuple[str | int, ...]] = set()
        """Under `local=True`, the paths of the tensors that the last call needed all rows of."""
        self._is_closed = False

    @property
    def compiles(self) -> int:
        """How many programs have been compiled."""
        return 1

    def run(self, request: Request[Rows, Result]) -> Result:
        """Runs a call if all ranks agree on it, and raises on all of them if not. Collective.

        The ranks meet once, and compare their batches, their writes to the model and their choices
        of a trace. Under `local=True` a trace is for the global shapes, which are known only after
        the ranks have exchanged their own, so the choices take a second meeting.
        """
        share_rows = request.share_rows
        rows: Rows | None = None

        # A meeting asks for the choice, so that a trace that fails on one rank raises on all.
        @cache
        def choice() -> Choice[Result]:
            self._require_open()
            return request.choose(rows)

        def details() -> Details:
            expect_same_batch(self.world, self.state.mesh, request.batch, local=bool(share_rows))
            shared = request.details() | self._writes()
            return shared if share_rows else shared | choice().details()

        with self.world.in_step(request.name, details, numbered=True) as block:
            block.awaits_update = request.awaits_update
            self._require_open()
            self._forget_writes()
            if share_rows is None:
                return choice().run()
            rows = share_rows()
            with self.world.in_step("its trace", lambda: choice().details()):
                return choice().run()

    def sync(self) -> None:
        """Brings the state up to date with what the loop has done. Only a model can be changed."""

    def whole_weights(self) -> dict[str, torch.Tensor]:
        """Returns CPU copies of the weights and buffers, by the model's names. Collective."""
        self.sync()
        tensors = {}
        with self.world.in_step("full_state_dict", self._writes, saves=True):
            for weight in self.state.weights:
                entry = weight.best
                whole = self.world.whole(entry.layout, entry.dtype, self.state.held(entry))
                # On real processes, `whole` may be the rank's own shard.
                copy = whole.to("cpu", copy=not self.world.runs_all_ranks)
                tensors |= dict.fromkeys(weight.names, copy)
        return tensors

    def assign_weights(self, tensors: Mapping[str, torch.Tensor], strict: bool) -> None:
        """Sets the weights, their masters and the buffers to rank 0's `tensors`. Collective."""
        self.sync()
        with self.world.in_step("load_state_dict") as block:
            source = WeightSource(
                self.world, self.state.weights, tensors, "the state dict", strict, self._vet_weights
            )
            if source.on_meta:
                raise ShardirError(
                    f"the state dict has no values for {listed(source.on_meta)}, which is lazy or "
                    "on the meta device"
                )
            block.writes = True
            source.assign(self.state)

    def close(self) -> None:
        """Frees the graphs, threads and buffers, and keeps the state. It involves no other rank."""
        self._is_closed = True
        self.checkpointer.close()
        self.first.close()
        self.world.close()
        gc.collect()  # a torch.fx graph module refers to itself

    def _vet_weights(self, tensors: Mapping[str, torch.Tensor], source: str) -> None:
        """Raises if the model cannot use these tensors, although their names and shapes fit."""

    def _writes(self) -> Details:
        """Returns a summary of the loop's writes to the state since the ranks last met."""
        return {}

    def _forget_writes(self) -> None:
        """Starts that summary anew."""

    def _require_open(self) -> None:
        if self._is_closed:
            raise ShardirError(
                "the step is closed; its state can still be read and saved, but it cannot run"
            )
