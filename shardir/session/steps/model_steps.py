"""The steps of `parallelize`, which follow a model and its optimizers."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.checkpoint.hooks import CheckpointHooks
from shardir.checkpoint.live import LiveHooks
from shardir.comm.interrupts import signals_held
from shardir.comm.world import World
from shardir.dialects.dist.mesh import Mesh
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import as_tensor, live
from shardir.eager.optimizers.left_out import StepInputs
from shardir.frontend.export import program_of
from shardir.frontend.training.optimizers import is_fusable, parameters_of
from shardir.interop.autocast import without_autocast
from shardir.passes.searching.decisions import remembering
from shardir.runtime.executable import Executable
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.shards import Shards, update_all
from shardir.runtime.signature import Results
from shardir.runtime.weight_source import given_names
from shardir.session.agreement import trace_details
from shardir.session.captured import supplying
from shardir.session.compiler import on_every_rank
from shardir.session.libraries import Libraries
from shardir.session.local.batch import LocalBatch
from shardir.session.meshes.choice import OpenMesh
from shardir.session.model_session import ModelSession
from shardir.session.own_loop.forward import DistributedForward
from shardir.session.own_loop.generation import Generate, generators_in
from shardir.session.own_loop.loop import Loop
from shardir.session.packing.forms import forms_of
from shardir.session.packing.savings import Savings
from shardir.session.pickling import keep_out_of_pickles
from shardir.session.request import Choice
from shardir.session.starting import Started, compile_and_start
from shardir.session.steps.steps import Steps
from shardir.session.symbol_fallback import compile_or_fix_symbols
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode, SourceModel, weights_of
from shardir.support.errors import ShardirError


class ModelSteps(Steps):
    """For each step, finds the trace whose guard holds, and runs that trace's program."""

    session: ModelSession

    def __init__(
        self,
        source: SourceModel,
        batch: Any,
        world: World,
        backend: str,
        libraries: Libraries,
        open_mesh: OpenMesh | None = None,
    ) -> None:
        """Traces and compiles the step for `batch`, and makes the model live. Collective.

        With `open_mesh`, the source's mesh only stands in until the first trace has chosen one.
        """
        self._source = source
        self._traces = TraceCache(source, batch)
        with remembering():
            first, started = self._start(batch, world, backend, open_mesh)
        session = ModelSession(started, source.model, backend, libraries)
        super().__init__(session)

        session.programs.add_first(first.guard.digest, started.executable)
        if forms := forms_of(started.executable):
            binding = started.executable.signature.bind(first.leaves, first.symbols)
            share = forms.share_skipped(started.executable, first.leaves, binding)
            self.savings = Savings(of_example=share, reasons=forms.reasons)
        self._traces.is_compiled = session.programs.has
        self._traces.forget_snapshots()
        for optimizer in source.optimizers:
            session.live.attach(optimizer, started=optimizer is source.in_program)
        self._inputs = StepInputs(session.live, source.optimizers)

        libraries.make_saving_collective(source.model, weakref.WeakMethod(self._save_pretrained))
        self._generating = self._take_over_generate()
        keep_out_of_pickles(source.model)

    def run(self, batch: Any, mode: Mode, local: bool, pad: Mapping[Any, float] | None) -> Results:
        if self._trains(mode) and not torch.is_grad_enabled():
            raise ShardirError(
                "the step was called under no_grad or inference_mode, but it always trains; for "
                "validation, use step.evaluate(batch), or step.evaluate(batch, fn=loss) for the "
                "loss"
            )
        self.session.sync()
        self.session.hyperparameters.follow(self._source.optimizers)
        return super().run(batch, mode, local, pad)

    def checkpoint_hooks(self) -> CheckpointHooks:
        return self.session.checkpoint_hooks(self._source.optimizers)

    def persistent_state(self) -> ShardedState:
        """Adds the state of the optimizers that run their own code, which no program declares."""
        hooks = LiveHooks(self.session.live, self._source.optimizers)
        state = self.session.state.view(without=())
        for optimizer in self._source.optimizers:
            if not is_fusable(optimizer):
                hooks.add_state_of(optimizer, state)
        return state

    def close(self) -> None:
        self._generating.clear()
        self._inputs.forget()
        super().close()

    def _start(
        self, batch: Any, world: World, backend: str, open_mesh: OpenMesh | None
    ) -> tuple[Selection, Started]:
        """Returns the first trace, and the state that its program has started."""
        source = self._source

        def start(selection: Selection, module: ModuleOp | None = None) -> Started:
            traced = selection.traced
            assert traced
            module = module or on_every_rank(world, lambda: program_of(traced, source.mesh)).module
            weights = weights_of(source.model, module)
            for name in traced.captured.keys() & given_names(module):
                weights[name] = traced.captured[name]
            return compile_and_start(module, world, weights, source.in_program, backend)

        if open_mesh:
            first, module = self._choose_mesh(batch, open_mesh)
        else:
            first = on_every_rank(world, lambda: self._traces.select(batch, Mode()))
            module = None
        if source.options.memory_limit is not None:  # it must hold at the bounds of `dynamic=`
            return first, start(first, module)

        def start_any(selection: Selection) -> Started:
            return start(selection, module if selection is first else None)

        return compile_or_fix_symbols(start_any, self._traces, world, first, batch, Mode())

    def _choose_mesh(self, batch: Any, open_mesh: OpenMesh) -> tuple[Selection, ModuleOp]:
        """Gives the source the best mesh. Returns the first trace, and its program there."""
        source = self._source
        source.options = open_mesh.with_hardware(source.options)

        def export(mesh: Mesh) -> tuple[Selection, ModuleOp]:
            source.mesh = mesh
            selection = self._traces.select(batch, Mode())
            assert selection.traced
            return selection, program_of(selection.traced, mesh).module

        first, module = on_every_rank(open_mesh.world, partial(export, source.mesh))
        reads_mesh = first.traced and first.traced.trace.reads_mesh
        choice = open_mesh.choose(module, (lambda mesh: export(mesh)[1]) if reads_mesh else None)
        source.mesh = choice.mesh
        source.options = replace(source.options, **choice.options)
        if reads_mesh:
            return on_every_rank(open_mesh.world, partial(export, choice.mesh))
        choice.apply(module)
        return first, module

    def _take_over_generate(self) -> list[DistributedForward]:
        """Has `generate` run compiled calls. The model refers only weakly to those it returns."""
        loop = Loop(self.session, self._source.options.for_evaluation())
        forwards = []
        for module in generators_in(self._source.model):
            forward = DistributedForward(module, loop)
            vars(module)["generate"] = Generate(module, self.session.world, weakref.ref(forward))
            forwards.append(forward)
        return forwards

    def _save_pretrained(
        self, path: object, dtype: torch.dtype, max_shard_size: int | str = "5GB"
    ) -> None:
        hooks = self.checkpoint_hooks()
        self.session.checkpointer.save_pretrained(path, dtype, max_shard_size, hooks)

    def _trains(self, mode: Mode) -> bool:
        return bool(self._source.optimizers) and not mode.evaluate

    def _pad_token(self) -> int | None:
        return self.session.libraries.pad_token_of(self._source.model)

    def _choose(self, batch: Any, rows: LocalBatch | None, mode: Mode) -> Choice[Results]:
        selection = self._traces.select(batch, mode)
        run = partial(self._run_trace, selection, batch, rows, mode)
        return Choice(partial(trace_details, selection), run)

    def _run_trace(
        self, selection: Selection, batch: Any, rows: LocalBatch | None, mode: Mode
    ) -> Results:
        selection, executable, binding = self.session.prepare(self._traces, selection, batch, mode)
        with signals_held():  # a handler must not see the state between the program and the rest
            with supplying(executable, selection.captured):
                results = self._execute(executable, selection.leaves, binding, rows, mode)
            self._finish(selection, executable, results, mode)
        return results._replace(sharded=())

    def _finish(
        self, selection: Selection, executable: Executable, results: Results, mode: Mode
    ) -> None:
        """Does what follows a step's program: the model's side effects, and other optimizers."""
        signature = executable.signature
        self.session.live.note_run(executable.written)
        stored = [as_tensor(shards.reduced()) for shards in results.sharded[: signature.stored]]
        selection.guard.effects.apply(selection.snapshot, stored, selection.symbols)
        if gradients := results.sharded[signature.stored :]:
            self._inputs.forget()
            self._update(signature.gradients, gradients, results.grad_norm)
        if self._trains(mode):
            self._inputs.note_run(selection.captured)

    def _update(
        self, names: Sequence[str], results: Sequence[Shards], norm: torch.Tensor | None
    ) -> None:
        """Runs the optimizers' own code on the gradients of `names`, which `results` start with.

        With a `norm`, the last result is what clipping divides the gradients by.
        """
        if norm is not None and self._source.options.may_skip and not norm.isfinite():
            return
        parameters = [self.session.live.tensors[name] for name in names]
        divisor = None if norm is None else results[-1].reduced().first
        for parameter in parameters_of(self._source.optimizers):
            parameter.grad = None  # a backward pass of the loop's own may have left one
        for parameter, shards in zip(parameters, results, strict=False):
            parameter.grad = _gradient(parameter, shards, divisor)
        try:
            with self.session.world.in_step("the update") as block, without_autocast():
                block.writes = True
                for optimizer in self._source.optimizers:
                    optimizer.step()
        finally:
            for parameter in parameters:
                parameter.grad = None


def _gradient(
    parameter: torch.Tensor, shards: Shards, divisor: torch.Tensor | None
) -> torch.Tensor:
    """Returns a live gradient of the parameter's dtype, whose shards keep any more digits."""
    wide = shards.cast(torch.promote_types(shards.dtype, parameter.dtype))
    if divisor is not None:
        update_all("div_", [wide], divisor)
    return live(Ref.to_all_of(Storage([wide], parameter.dtype)))
