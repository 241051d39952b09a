"""The step that `parallelize` returns, which follows its model and its optimizer."""

import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from shardir.api.step import Step
from shardir.checkpoint.hooks import CheckpointHooks
from shardir.checkpoint.live import LiveHooks
from shardir.comm.agreement import together
from shardir.comm.interrupts import signals_held
from shardir.comm.world import World
from shardir.dialects.dist.mesh import Mesh
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import as_tensor, live
from shardir.eager.optimizers.left_out import StepInputs
from shardir.frontend.export import program_of
from shardir.frontend.training.optimizers import is_fusable, parameters_of
from shardir.integrations import pad_token_of, weight_format
from shardir.integrations.saving import make_saving_collective
from shardir.interop.autocast import without_autocast
from shardir.runtime.executable import Executable
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.shards import Shards
from shardir.runtime.signature import Results
from shardir.runtime.weight_source import given_names
from shardir.session.agreement import batch_details
from shardir.session.captured import supplying
from shardir.session.local.batch import LocalBatch
from shardir.session.local.padding import Padding
from shardir.session.own_loop.context import CallContext
from shardir.session.own_loop.forward import DistributedForward
from shardir.session.own_loop.generation import Generate, generators_in
from shardir.session.same_batch import expect_same_batch
from shardir.session.session import ShardedModel, trace_details, with_or_without_symbols
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode, SourceModel, weights_of
from shardir.support.errors import ShardirError


class ModelStep(Step):
    """Before each run it takes in replaced tensors, finds the trace whose guard holds, and that trace's program."""

    def __init__(
        self, source: SourceModel, batch: Any, mesh: Mesh, world: World, backend: str
    ) -> None:
        self._source, self._world = source, world
        self._traces = traces = TraceCache(source, batch)

        def build(selection: Selection) -> None:
            traced = selection.traced
            assert traced
            program, _ = together(world.all_gather_object, lambda: program_of(traced, mesh))
            weights = weights_of(source.model, program.module)
            weights |= {
                name: traced.captured[name]
                for name in traced.captured.keys() & given_names(program.module)
            }
            self._build(
                program, world, weights, source.in_program, backend, weight_format(source.model)
            )

        first, _ = together(world.all_gather_object, lambda: traces.select(batch, Mode()))
        if source.options.memory_limit is None:
            first, _ = with_or_without_symbols(build, traces, world, first, batch, Mode())
        else:  # it must hold at the bounds of `dynamic=`
            build(first)
        self._sharded = ShardedModel(source.model, self._state, world, self._first.envs, backend)
        self._live, self._programs = self._sharded.live, self._sharded.programs
        self._programs.add_first(first.guard.digest, self._first)
        for optimizer in source.optimizers:
            self._live.attach(optimizer, started=optimizer is source.in_program)
        self._inputs = StepInputs(self._live, source.optimizers)
        make_saving_collective(source.model, weakref.WeakMethod(self.save_pretrained))
        self._forwards: dict[torch.nn.Module, DistributedForward] = {}
        context = CallContext(source.model, self._sharded, source.options.for_evaluation(), backend)
        for module in generators_in(source.model):
            forward = self._forwards[module] = DistributedForward(module, context)
            vars(module)["generate"] = Generate(module, world, weakref.ref(forward))
        traces.is_compiled = self._programs.has
        traces.forget_snapshots()

    @property
    def compiles(self) -> int:
        return self._programs.compiles

    def close(self) -> None:
        self._programs.close()
        self._forwards.clear()
        self._inputs.forget()
        super().close()

    def _run(self, batch: Any, local: bool, mode: Mode) -> Results:
        trains = bool(self._source.optimizers) and not mode.evaluate
        if trains and not torch.is_grad_enabled():
            raise ShardirError(
                "the step was called under no_grad or inference_mode, but it always trains; for validation, use "
                "step.evaluate(batch), or step.evaluate(batch, fn=loss) for the loss"
            )
        self._sync()
        select = cache(partial(self._select, batch, mode))

        def details() -> dict[str, object]:
            expect_same_batch(self._world, self._state.mesh, batch, local)
            shared = batch_details(batch, local, self._hyperparameters if trains else None, mode.fn)
            return (
                shared
                | self._live.bindings.log.details()
                | ({} if local else trace_details(select()))
            )

        with self._world.in_step("evaluate" if mode.evaluate else "step", details, numbered=True):
            self._require_open()
            self._live.bindings.log.clear()
            if not local:
                return self._run_selected(select(), batch, None, mode)
            rows = self._local_batch(batch, Padding(mode.pad, pad_token_of(self._source.model)))
            select = cache(partial(self._select, rows.template, mode))
            with self._world.in_step("its trace", lambda: trace_details(select())):
                return self._run_selected(select(), rows.template, rows, mode)

    def _select(self, batch: Any, mode: Mode) -> Selection:
        self._require_open()
        return self._traces.select(batch, mode)

    def _run_selected(
        self, selection: Selection, batch: Any, rows: LocalBatch | None, mode: Mode
    ) -> Results:
        selection, executable, binding = self._sharded.prepare(self._traces, selection, batch, mode)
        with signals_held():
            with supplying(executable, selection.captured):
                results = self._execute(executable, selection.leaves, binding, rows, mode)
            return self._finish(selection, executable, results, mode)

    def _finish(
        self, selection: Selection, executable: Executable, results: Results, mode: Mode
    ) -> Results:
        """Does the part of a step that follows its program: the model's side effects, and other optimizers."""
        self._live.note_run(executable.written)
        stored, gradients = (
            results.sharded[: executable.signature.stored],
            results.sharded[executable.signature.stored :],
        )
        tensors = [as_tensor(shards.reduced()) for shards in stored]
        selection.guard.effects.apply(selection.snapshot, tensors, selection.symbols)
        if gradients:
            self._inputs.forget()
            self._update(executable.signature.gradients, gradients, results.grad_norm)
        if self._source.optimizers and not mode.evaluate:
            self._inputs.note_run(selection.captured)
        return results._replace(sharded=())

    def _update(
        self, names: Sequence[str], results: Sequence[Shards], norm: torch.Tensor | None
    ) -> None:
        """Runs the optimizers' own code. With a norm, the last result is what the gradients must be divided by."""
        if norm is not None and self._source.options.may_skip and not norm.isfinite():
            return
        parameters = [self._live.tensors[name] for name in names]
        divisor = None if norm is None else results[-1].reduced().first
        for parameter in parameters_of(self._source.optimizers):
            parameter.grad = None  # a backward pass of the loop's own may have left one
        for parameter, shards in zip(parameters, results, strict=False):
            wide = shards.cast(torch.promote_types(shards.dtype, parameter.dtype))
            if divisor is not None:
                for shard in wide.tensors.values():
                    shard.div_(divisor)
            parameter.grad = live(Ref.to_all_of(Storage([wide], parameter.dtype)))
        try:
            with self._world.in_step("the update") as call, without_autocast():
                call.writes = True
                for optimizer in self._source.optimizers:
                    optimizer.step()
        finally:
            for parameter in parameters:
                parameter.grad = None

    def _sync(self) -> None:
        self._sharded.sync()
        self._hyperparameters.follow(self._source.optimizers)

    def _all_state(self) -> ShardedState:
        hooks, view = LiveHooks(self._live, self._source.optimizers), self._state.view(without=())
        for optimizer in self._source.optimizers:
            if not is_fusable(optimizer):
                hooks.add_state_of(optimizer, view)
        return view

    def _hooks(self) -> CheckpointHooks:
        self._sync()
        return self._sharded.hooks(self._source.optimizers)
