"""A session that follows a model, for `parallelize`, `distribute`, evaluation and generation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardir.checkpoint.live import LiveHooks
from shardir.checkpoint.packing import require_same_packing
from shardir.eager.live.unreduced import Unreduced
from shardir.eager.optimizers.updater import Updater
from shardir.eager.state.live_state import LiveState
from shardir.interop import trees
from shardir.runtime.executable import Executable
from shardir.runtime.signature import Binding
from shardir.session.libraries import Libraries
from shardir.session.program_cache import ProgramCache
from shardir.session.quantized import in_librarys_form, in_parts
from shardir.session.request import Details
from shardir.session.session import Session
from shardir.session.starting import Started
from shardir.session.symbol_fallback import compile_or_fix_symbols, select_without_symbols
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError


class Prepared(NamedTuple):
    """A call that is ready to run: its trace, that trace's program, and its symbols' values."""

    selection: Selection
    executable: Executable
    binding: Binding


class ModelSession(Session):
    """Makes the model's tensors live, and keeps a program for each of the model's traces."""

    def __init__(
        self, started: Started, model: torch.nn.Module, backend: str, libraries: Libraries
    ) -> None:
        """The state must have just been started from the weights of `model`."""
        super().__init__(started, libraries.weight_format(model))
        self.model = model
        self.backend = backend
        self.libraries = libraries
        self.live = LiveState(self.state, self.world, model)
        self.programs = ProgramCache(self.live, self.first.envs, backend)
        self.updater = Updater(self.live)
        self.unreduced = Unreduced()
        self._is_quantized = bool(self.live.quantized_parts)

    @property
    def compiles(self) -> int:
        return self.programs.compiles

    def sync(self) -> None:
        self.updater.finish()
        self.live.sync()

    def prepare(self, traces: TraceCache, selection: Selection, batch: Any, mode: Mode) -> Prepared:
        """Returns the program for a trace that all ranks chose, compiled if new. Collective."""
        traces.confirm()
        selection, executable = compile_or_fix_symbols(
            self.programs.get, traces, self.world, selection, batch, mode
        )
        try:
            return _bound(selection, executable)
        except ShardirError:  # importing the trace has added a condition that this batch fails
            selection = select_without_symbols(traces, self.world, batch, mode)
            return _bound(selection, self.programs.get(selection))

    def checkpoint_hooks(
        self, optimizers: Sequence[torch.optim.Optimizer], trained_only: bool = False
    ) -> LiveHooks:
        """Returns what joins the model and these optimizers to one save or load. Collective."""
        for optimizer in optimizers:
            self.live.attach(optimizer)
        self.sync()
        self._follow_quantization()
        self.hyperparameters.follow(optimizers)
        return LiveHooks(self.live, optimizers, trained_only)

    def whole_weights(self) -> dict[str, torch.Tensor]:
        weights = super().whole_weights()
        parts = self.live.quantized_parts
        return in_librarys_form(weights, parts, self.model) if parts else weights

    def assign_weights(self, tensors: Mapping[str, torch.Tensor], strict: bool) -> None:
        self.sync()
        parts = self.live.quantized_parts
        super().assign_weights(in_parts(tensors, parts) if parts else tensors, strict)

    def close(self) -> None:
        self.programs.close()
        super().close()

    def _vet_weights(self, tensors: Mapping[str, torch.Tensor], source: str) -> None:
        require_same_packing(self.live.quantized_parts, tensors, source)

    def _follow_quantization(self) -> None:
        """Changes the format of the model's files if the loop has quantized it, or undone that."""
        if self._is_quantized != bool(self.live.quantized_parts):
            self._is_quantized = not self._is_quantized
            self.checkpointer.weight_format = self.libraries.weight_format(self.model)

    def _writes(self) -> Details:
        return self.live.bindings.log.details()

    def _forget_writes(self) -> None:
        self.live.bindings.log.clear()


def _bound(selection: Selection, executable: Executable) -> Prepared:
    signature = executable.signature
    assert signature.input_tree
    # Batches whose keys come in different orders may share a program, which has the first's order.
    leaves = trees.reordered(selection.leaves, selection.guard.inputs.tree, signature.input_tree)
    binding = signature.bind(leaves, selection.symbols)
    return Prepared(selection._replace(leaves=leaves), executable, binding)
