"""The step that `parallelize` returns, which follows its model and its optimizer."""

import weakref
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import torch

from shardir.api.model import Mode, SourceModel, weights_of
from shardir.api.program_cache import ProgramCache
from shardir.api.step import Step
from shardir.api.trace_cache import Selection, TraceCache
from shardir.dialects.dist.mesh import Mesh
from shardir.errors import ShardirError
from shardir.frontend.export import program_of
from shardir.integrations import weight_format
from shardir.integrations.saving import make_saving_collective
from shardir.runtime.call_details import batch_details
from shardir.runtime.captured import captured_details, supplying
from shardir.runtime.checkpoint.load import MakeRoom
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.groups import PeerError
from shardir.runtime.distributed.world import World
from shardir.runtime.live.storage import drop_host_copies
from shardir.runtime.local_batch import LocalBatch
from shardir.runtime.signature import Results
from shardir.runtime.state.live_state import LiveState
from shardir.runtime.state.weight_source import given_names

T = TypeVar("T")


class ModelStep(Step):
    """Before each run it takes in replaced tensors, finds the trace whose guard holds, and that trace's program."""

    def __init__(self, source: SourceModel, batch: Any, mesh: Mesh, world: World, backend: str) -> None:
        self._traces, self._world = TraceCache(source, batch), world
        traces = self._traces

        def build(selection: Selection) -> None:
            traced = selection.traced
            assert traced
            program, _ = together(world.all_gather_object, lambda: program_of(traced, mesh))
            weights = weights_of(source.model, program.module)
            weights |= {name: traced.captured[name] for name in traced.captured.keys() & given_names(program.module)}
            self._build(program, world, weights, source.optimizer, backend, weight_format(source.model))

        first, _ = together(world.all_gather_object, lambda: traces.select(batch, Mode()))
        if source.options.memory_limit is None:
            first, _ = self._with_or_without_symbols(build, first, batch, Mode())
        else:  # it must hold at the bounds of `dynamic=`
            build(first)
        self._live = LiveState(self._state, world, source.model, source.optimizer)
        self._programs = ProgramCache(first.guard.digest, self._first, self._live, backend)
        make_saving_collective(source.model, weakref.WeakMethod(self.save_pretrained))
        traces.is_compiled = self._programs.has
        traces.forget_snapshots()

    @property
    def compiles(self) -> int:
        return self._programs.compiles

    def close(self) -> None:
        self._programs.close()
        super().close()

    def _run(self, batch: Any, local: bool, mode: Mode) -> Results:
        trains = self._hyperparameters.optimizer is not None and not mode.evaluate
        if trains and not torch.is_grad_enabled():
            raise ShardirError(
                "the step was called under no_grad or inference_mode, but it always trains; for validation, use "
                "step.evaluate(batch), or step.evaluate(batch, fn=loss) for the loss"
            )
        self._sync()
        select = cache(partial(self._select, batch, mode))

        def details() -> dict[str, object]:
            shared = batch_details(batch, local, self._hyperparameters if trains else None, mode.fn)
            return shared | self._writes() | ({} if local else _trace_details(select()))

        with self._world.in_step("evaluate" if mode.evaluate else "step", details, numbered=True):
            self._require_open()
            self._live.bindings.log.clear()
            if not local:
                return self._run_selected(select(), batch, None, mode)
            rows = LocalBatch(batch, self._world, self.program.mesh, self._first.signature)
            select = cache(partial(self._select, rows.template, mode))
            with self._world.in_step("its trace", lambda: _trace_details(select())):
                return self._run_selected(select(), rows.template, rows, mode)

    def _select(self, batch: Any, mode: Mode) -> Selection:
        self._require_open()
        return self._traces.select(batch, mode)

    def _run_selected(self, selection: Selection, batch: Any, rows: LocalBatch | None, mode: Mode) -> Results:
        drop_host_copies()
        selection, executable = self._with_or_without_symbols(self._programs.get, selection, batch, mode)
        try:
            binding = executable.signature.bind(selection.leaves, selection.symbols)
        except ShardirError:  # importing the trace has added a guard
            selection = self._select_fixed(batch, mode)
            executable = self._programs.get(selection)
            binding = executable.signature.bind(selection.leaves)
        with supplying(executable, selection.captured):
            results = self._execute(executable, selection.leaves, binding, rows, mode)
        self._live.note_run(executable.written)
        selection.guard.effects.apply(selection.snapshot, results.stored, selection.symbols)
        return results

    def _with_or_without_symbols(
        self, compile_: Callable[[Selection], T], selection: Selection, batch: Any, mode: Mode
    ) -> tuple[Selection, T]:
        """Compiles for fixed shapes and numbers if that fails with symbols. Compiles fail on all ranks or on none."""
        variables = selection.guard.inputs.variables
        try:
            compiled = compile_(selection)
        except Exception as error:
            if not selection.traced or not selection.traced.symbols or isinstance(error, PeerError | Warning):
                raise
            self._traces.forget(selection.guard)
            compiled = compile_(selection := self._select_fixed(batch, mode))
            self._traces.dynamism.give_up(variables, error)
        else:
            self._traces.dynamism.note_compiled(variables)
        return selection, compiled

    def _select_fixed(self, batch: Any, mode: Mode) -> Selection:
        return together(self._world.all_gather_object, lambda: self._traces.select_fixed(batch, mode))[0]

    def _sync(self) -> None:
        self._live.sync()
        self._hyperparameters.follow()

    def _writes(self) -> dict[str, object]:
        return self._live.bindings.log.details()

    def _load(self, load: Callable[[MakeRoom], Any]) -> Any:
        loaded: set[str] = set()

        def make_room(slots: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype]) -> None:
            self._live.make_room(slots, dtypes)
            loaded.update(filter(None, slots.values()))

        extras = load(make_room)
        self._live.bindings.log.clear()
        self._live.show_slots(loaded)
        return extras


def _trace_details(selection: Selection) -> dict[str, object]:
    walk = selection.snapshot.walk
    paths = (walk.path_of(position) for position in selection.guard.captured)
    digest = {"trace of the model (its attributes, modes, hooks and flags)": selection.guard.digest}
    numbers = {name: selection.symbols[symbol] for name, symbol in selection.guard.inputs.taken.items()}
    return digest | numbers | captured_details(dict(zip(map(str, paths), selection.captured, strict=True)))
