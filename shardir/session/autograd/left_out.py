"""The outputs that a packed call has left out. The dense program computes them if they are read."""

import weakref
from collections.abc import Generator, Sequence
from contextlib import contextmanager

import torch

from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import live
from shardir.interop.private.copy_on_write import lazy_clone
from shardir.runtime.executable import Form, RunSnapshot
from shardir.runtime.sharded_state import on_processes
from shardir.runtime.shards import Shards
from shardir.session.autograd.two_phase_run import TwoPhaseRun
from shardir.session.model_session import Prepared
from shardir.session.packing.forms import forms_of
from shardir.session.spread_batch import SpreadBatch


class LeftOutOutputs:
    """Keeps a call's batch and weights for as long as the loop holds one of those outputs.

    The weights are copied only if something writes to them in that time.
    """

    def __init__(
        self,
        prepared: Prepared,
        rows: SpreadBatch | None,
        seeds: Sequence[torch.Tensor],
        before: RunSnapshot,
    ) -> None:
        selection, self._dense, self._binding = prepared
        self._rows = rows and rows.frozen()
        self._leaves = [
            leaf if rows and rows.stands_for(leaf) else leaf.detach().clone()
            for leaf in selection.leaves
        ]
        self._seeds = seeds
        self._before = before
        self._states = self._dense.copy_states(self._dense.used, lazy_clone)
        self._storages: dict[int, weakref.ref[Storage]] = {}

    def tensor(self, position: int) -> torch.Tensor:
        """Returns a live tensor for an output, whose first read is collective."""
        result = self._binding.results[position]
        assert result is not None
        layout, dtype = result
        settled = on_processes(layout).with_partial(())
        storage = Storage([Shards.empty(self._dense.world, settled, dtype)])
        storage.unsettled = self._compute
        self._storages[position] = weakref.ref(storage)
        return live(Ref.to_all_of(storage))

    def _compute(self) -> None:
        dense = self._dense
        with dense.world.in_step("a read of the model's output"):
            if not dense.programs:  # they have been dropped to make room for others
                dense.build()
            layouts = self._binding.inputs[: len(self._leaves)]
            cut = self._rows.cutter(self._leaves, layouts) if self._rows else None
            with self._with_old_state(), dense.repeating(self._before):
                run = TwoPhaseRun(Form(dense, self._leaves, self._binding, cut), self._seeds)
            outputs = run.take_outputs()
            for position, reference in self._storages.items():
                shards = outputs[position].reduced()  # on every rank, whatever it has freed
                if storage := reference():
                    storage.unsettled = None
                    storage.copies = (shards,)
        if forms := forms_of(dense):
            forms.deferral.count_read()

    @contextmanager
    def _with_old_state(self) -> Generator[None]:
        envs = self._dense.envs
        now = {rank: env.state for rank, env in envs.items()}
        try:
            for rank, env in envs.items():
                env.state = self._states[rank]
            yield
        finally:
            for rank, env in envs.items():
                env.state = now[rank]
