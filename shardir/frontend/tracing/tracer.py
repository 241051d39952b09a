"""Runs a model's forward and backward pass under a recorder, and collects the `Trace`."""

import warnings
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from shardir.dialects.dist.origin import Origin, Phase
from shardir.frontend.guards.surroundings import surroundings_of
from shardir.frontend.guards.watch import Watch
from shardir.frontend.tracing.attention import fused_attention
from shardir.frontend.tracing.branches import recording_branches, recording_checks
from shardir.frontend.tracing.calls import CallRequest, TracedCall, traced_call
from shardir.frontend.tracing.devices import HOST, tracing_on
from shardir.frontend.tracing.gradients import SavedGradients, leaves_behind
from shardir.frontend.tracing.losses import loss_and_metrics, loss_of_model
from shardir.frontend.tracing.manual.regions import Placing
from shardir.frontend.tracing.masked_reads import MaskedReads
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.one_hot import checked_one_hot
from shardir.frontend.tracing.precision import MixedPrecisionRecorder
from shardir.frontend.tracing.raw_memory import is_in_an_array, watching_raw_memory
from shardir.frontend.tracing.recurrence import whole_recurrences
from shardir.frontend.tracing.sources import Origins, error_from, error_here
from shardir.frontend.tracing.tape import Value, now
from shardir.frontend.tracing.tiled_heads import TiledHeads
from shardir.frontend.tracing.trace import Job, Trace, roots_of
from shardir.interop import trees
from shardir.interop.autocast import without_autocast
from shardir.interop.private import tracing as internals
from shardir.interop.private.bitsandbytes_tracing import traceable_bitsandbytes
from shardir.interop.private.hooks import gradient_hooks
from shardir.interop.private.multimodal import masking_windows
from shardir.interop.private.reference_code import prefer_reference_code, without_kernels
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.transformers_tracing import (
    guarding_collected_outputs,
    reporting_as_fake,
    summing_experts_at_once,
)
from shardir.interop.private.trl_tracing import unchunked_log_probabilities
from shardir.interop.quantized import HOLDERS
from shardir.support.errors import ShardirError, ShardirWarning


def trace(job: Job) -> Trace:
    """Runs the job on tensors with no data. Leaves Python state and generators as they were.

    Under `precision=`, the model may run a second time: see `precision.py`.
    """
    prefer_reference_code()
    tracer, traced = _run(job)
    if kept := tracer.better_unrounded():
        traced = _trace_unrounded(job, kept) or traced
    return traced


def _run(job: Job, kept: Collection[str] = ()) -> tuple["_Tracer", Trace]:
    """Runs the job, and once more if it was refused at an `x[mask]`: see `masked_reads.py`."""
    tracer = _Tracer(job, kept)
    try:
        return tracer, tracer.run()
    except ShardirError:
        if not tracer.recorder.is_refused_at_mask:
            raise
    tracer = _Tracer(job, kept)
    tracer.masked_reads = MaskedReads(tracer.recorder)
    return tracer, tracer.run()


def _trace_unrounded(job: Job, kept: Collection[str]) -> Trace | None:
    """Traces again without rounding `kept`. Warns and returns None if the model then fails."""
    try:
        return _run(job, kept)[1]
    except ShardirError as error:
        names = ", ".join(sorted(kept))
        message = (
            f"precision= rounds {names} to {job.precision}, because the model fails otherwise: "
            f"{error}"
        )
        warnings.warn(message, ShardirWarning, stacklevel=4)
        return None


class _Tracer:
    """One run of a job. `kept` names the buffers and arguments that are not to be rounded."""

    def __init__(self, job: Job, kept: Collection[str] = ()) -> None:
        self.job = job
        self.trace = Trace()
        self.origins = Origins(job.model, job.prefix)
        self.heads = TiledHeads(self.origins, self.trace.default_tiles)
        self.mixed: MixedPrecisionRecorder | None = None
        if job.precision:
            self.mixed = MixedPrecisionRecorder(self.origins, job.device, job.precision, kept)
        self.recorder = self.mixed or Functionalizer(self.origins, job.device)
        self.recorder.readings = None if job.variables.stands_alone else self.trace.readings
        self.masked_reads: MaskedReads | None = None
        self.saved_gradients = SavedGradients()
        self.proxies: dict[str, torch.Tensor] = {}
        """The traced tensor that stands in for each of the model's, by name."""
        self.first_values: dict[str, Value] = {}
        """The value of each proxy as the forward pass starts, which is after any rounding."""
        self.watch = Watch(roots_of(job.model, job.loss))
        if any(state.part for state in job.states):
            self.watch.walk.learn(HOLDERS)  # now, so that it sees them without their proxies
        walk = weakref.proxy(self.watch.walk)  # traced tensors keep the recorder alive
        self.recorder.outlives = lambda tensor: id(tensor) in walk.index
        self.recorder.is_in_outside_array = lambda tensor: is_in_an_array(tensor, walk.objects)
        self.replaced: set[str] = set()
        """The constants that the forward pass has replaced by a tensor of another shape."""

    def run(self) -> Trace:
        try:
            self._record()
            self._note_surroundings()
        finally:
            self.watch.walk.restore()
            if self.job.on_scope:
                self.job.on_scope(self.watch.scope)
            self.recorder.close()
        self.trace.draws = self.recorder.draws.of_step()
        self.trace.assertions = self.recorder.assertions.values
        self.trace.inexact = self.recorder.inexact
        return self.trace

    def better_unrounded(self) -> set[str]:
        """Returns what the run has rounded although no layer reads it, or the model writes it."""
        if self.mixed is None:
            return set()
        written = {
            name
            for name in self.trace.writes
            if self.first_values[name] is not self.trace.states[name]
        }
        results = [*self.trace.outputs, *self.trace.metrics]
        return written | self.mixed.entries_that_feed_no_layer(results)

    def _record(self) -> None:
        """Runs the model. Raises the recorder's first refusal, even if the model has caught it."""
        try:
            with ExitStack() as stack:
                self._enter_modes(stack)
                self._step(self._prepare())
                if self.masked_reads:
                    self.masked_reads.refuse_survivors()
        except Exception as error:
            raise self.origins.placed(self.recorder.refusal or error_from(error))  # noqa: B904
        if self.recorder.refusal:
            raise self.recorder.refusal

    def _note_surroundings(self) -> None:
        """Gives the model its own tensors back, and notes any other change as an effect."""
        for state in self.job.states:
            if state.name not in self.replaced:
                for table, key in state.places:
                    table[key] = state.tensor
            state.take_attributes(self.proxies[state.name])
        originals = {id(self.proxies[state.name]): state.tensor for state in self.job.states}

        def original_of(tensor: torch.Tensor) -> torch.Tensor | None:
            return originals.get(id(tensor), None if self.recorder.owns(tensor) else tensor)

        around = self.trace.surroundings = surroundings_of(self.watch, original_of)
        self.trace.stored = list(map(self.recorder.read, around.effects.computed))
        captured = self.recorder.captured.values()
        self.trace.outside = [(tensor, value) for tensor, value in captured if value.data is tensor]

    def _enter_modes(self, stack: ExitStack) -> None:
        stack.enter_context(tracing_on(self.job.device))
        stack.enter_context(torch.inference_mode(False))
        # Anomaly detection would read the gradients' values.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        call = self.job.call
        with_grad = self.job.trained is not None or (call is not None and call.with_grad)
        stack.enter_context(torch.set_grad_enabled(bool(with_grad)))
        stack.enter_context(internals.traceable())
        stack.enter_context(watching_raw_memory(self.recorder))
        stack.enter_context(fused_attention())
        stack.enter_context(whole_recurrences())
        stack.enter_context(Placing(self.recorder, self.job.mesh, self.trace).active())
        stack.enter_context(recording_branches(self.recorder))
        stack.enter_context(recording_checks(self.recorder))
        stack.enter_context(checked_one_hot())
        stack.enter_context(without_kernels())
        stack.enter_context(reporting_as_fake(self.recorder.has_no_values))
        stack.enter_context(summing_experts_at_once())
        quantized = (state.weight for state in self.job.states if state.part)
        stack.enter_context(traceable_bitsandbytes(quantized))
        stack.enter_context(guarding_collected_outputs(self._refuse_to_collect))
        stack.enter_context(masking_windows(self.origins.names, self.recorder.has_no_values))
        stack.enter_context(unchunked_log_probabilities(self.heads.computing))
        stack.enter_context(self.saved_gradients)
        if self.mixed:
            stack.enter_context(self.mixed.rounding_arguments(self.job.model))
        if self.masked_reads:
            stack.enter_context(self.masked_reads)
        stack.enter_context(self.origins.following())
        self.recorder.draws.start(self.job.device)

    def _refuse_to_collect(self, name: str) -> None:
        self.recorder.refuse(error_here(f"a model around this module collects its layers' {name}"))

    def _prepare(self) -> Any:
        """Replaces the model's tensors by proxies, and returns a batch of proxies."""
        batch = self._batch_proxy()
        for state in self.job.states:
            self._install_proxy(state)
        self.saved_gradients.clear(state.tensor for state in self.job.states)
        if self.job.eval_mode:
            # An override of `train` may ask for the weights' device, swap kernels or merge adapters
            # into the weights. So it runs as part of the trace.
            with self.recorder.recording(), self.watch.running():
                self.job.model.eval()
            self.watch.disregard_changes()
            self.first_values = {
                name: self.recorder.read(proxy) for name, proxy in self.proxies.items()
            }
        return batch

    def _step(self, batch: Any) -> None:
        if self.job.call:
            return self._call(batch, self.job.call)
        with self.recorder.recording(), self.watch.running():
            if self.job.trained is not None:
                output = self._loss(batch)
                self._backward(output, self.job.trained)
            elif self.job.loss:
                output = self.job.loss(self.job.model, batch)
            else:
                output = trees.call(self.job.model, batch)
        self.trace.outputs, self.trace.output_tree = self._flattened(output)
        for state in self.job.states:
            self._note_write(state)

    def _call(self, batch: Any, request: CallRequest) -> None:
        """Traces a call in the user's own loop, and a backward pass from its seeded outputs."""
        assert self.job.loss is not None
        leaves, _ = trees.flatten(batch)
        inputs = {index: leaves[index].requires_grad_() for index in request.inputs}
        self.recorder.assertions.is_caught = request.is_caught
        with self.recorder.recording(), self.watch.running():
            result = self.job.loss(self.job.model, batch)
        for leaf, first in zip(leaves, self.trace.batch, strict=True):
            if self.recorder.read(leaf) is not first:
                raise ShardirError("the model changes a tensor among its arguments in place")
        call = traced_call(result, request, self.recorder, list(self.watch.walk.index), leaves)
        call.turn = now()
        self.trace.call = call
        outputs = call.templates.computed
        self.trace.outputs = list(map(self.recorder.read, outputs))
        if self.mixed:
            call.rounded = self.mixed.rounded_among(self.trace.batch, self.trace.outputs)
        trained = [state for state in self.job.states if state.tensor.requires_grad]
        reached = {id(leaf) for leaf in leaves_behind(outputs)}
        self._refuse_trained_wrappers(outputs)
        call.parameters = tuple(
            state.name
            for state in trained
            if id(state.tensor) in reached or id(self.proxies[state.name]) in reached
        )
        if call.seeded:
            self._backward_of_call(call, inputs, trained)
        for state in self.job.states:
            self._note_write(state)

    def _backward_of_call(
        self, call: TracedCall, inputs: dict[int, torch.Tensor], trained: Sequence[ModelTensor]
    ) -> None:
        """Differentiates the seeded outputs. Their own gradients are new inputs of the tape."""
        roots = [call.templates.computed[index] for index in call.seeded]
        seeds = [
            self.recorder.input(Meta.dense(Meta.of(root).shape, root.dtype), root.device)
            for root in roots
        ]
        call.seeds = self.recorder.inputs[-len(seeds) :]
        with self.recorder.recording(), self.watch.running():
            self._differentiate(roots, seeds, trained)
        call.parameters = tuple(dict.fromkeys([*call.parameters, *self.trace.gradients]))
        call.input_gradients = {
            index: self.recorder.read(tensor.grad)
            for index, tensor in inputs.items()
            if tensor.grad is not None
        }

    def _flattened(self, output: Any) -> tuple[list[Value], trees.Tree]:
        tensors, tree = trees.flatten(output, lossy=True, marks_host=self.job.device != HOST)
        return list(map(self.recorder.read, tensors)), tree

    def _batch_proxy(self) -> Any:
        """Returns the batch with a traced input for each tensor, and with the job's symbols."""
        batch = self.job.batch
        variables = self.job.variables
        metas = [Meta.like(tensor, tensor.dtype) for tensor in trees.flatten(batch)[0]]
        shaped = zip(metas, variables.shapes(batch), strict=True)
        proxies = [
            self.recorder.input(meta if shape == meta.shape else meta.resized(shape))
            for meta, shape in shaped
        ]
        tree = trees.map_values(variables.tree(batch), lambda _, value: to_torch(value))
        self.trace.batch = list(self.recorder.inputs)
        if self.mixed:
            self.mixed.from_batch.update(self.trace.batch)
            self.mixed.unrounded.update(
                value for value in self.trace.batch if self.mixed.is_wide(value.meta.dtype)
            )
        return trees.unflatten(tree, proxies)

    def _install_proxy(self, state: ModelTensor) -> None:
        """Puts a tensor with no data wherever the model has `state`."""
        meta = Meta.like(state.in_shape, state.dtype(self.job.precision))
        proxy = self.recorder.input(meta)
        self.trace.states[state.name] = self.recorder.inputs[-1]
        if state.part:
            proxy = proxy.view(state.tensor.shape).detach()
        elif state.role == "parameter":
            internals.mark_as_parameter(proxy.requires_grad_(state.tensor.requires_grad))
            # In the user's own loop, the real parameter's hooks run when it gets its gradient.
            if proxy.requires_grad and not self.job.call:
                for hook in gradient_hooks(state.tensor):
                    proxy.register_hook(hook)
            if self.mixed:
                self.mixed.from_parameters.add(self.recorder.inputs[-1])
        elif self.mixed:
            proxy = self.mixed.enter(state.name, proxy)
        first = self.first_values[state.name] = self.recorder.read(proxy)
        if first.call is not None:
            first.call.origin = Origin(Phase.FORWARD, state.module)
        state.dress(proxy)
        self.proxies[state.name] = self.recorder.proxies[id(state.tensor)] = proxy
        for table, key in state.places:
            table[key] = proxy
        of_weight = self.recorder.proxies.get(id(state.weight))
        if state.part and of_weight is not None and state.part.table is vars(state.weight):
            vars(of_weight)[state.part.key] = proxy  # `dress` has copied the real one there

    def _loss(self, batch: Any) -> torch.Tensor:
        """Runs the forward pass of a training step, notes its metrics, and returns its loss."""
        model = self.job.model
        if self.job.loss is None:
            return loss_of_model(trees.call(model, batch))
        model_outputs: list[Any] = []
        with model.register_forward_hook(lambda _, args, output: model_outputs.append(output)):
            loss, metrics = loss_and_metrics(self.job.loss(model, batch), model_outputs)
        if not isinstance(metrics, dict) or metrics:
            self.trace.metrics, self.trace.metrics_tree = self._flattened(metrics)
        return loss

    def _backward(self, loss: torch.Tensor, trained: Collection[str]) -> None:
        states = [
            state
            for state in self.job.states
            if state.name in trained and state.tensor.requires_grad
        ]
        if not states or not loss.requires_grad:
            raise ShardirError(
                "the loss depends on none of the optimizer's parameters that require a gradient"
            )
        self._refuse_trained_wrappers([loss])
        self.origins.backward = True
        self._differentiate([loss], [self._seed(loss)], states)

    def _refuse_trained_wrappers(self, roots: Sequence[torch.Tensor]) -> None:
        """Raises if a quantized weight would get a gradient. Most get none, frozen or not."""
        names = {id(state.weight): state.name for state in reversed(self.job.states) if state.part}
        for leaf in leaves_behind(roots) if names else ():
            if id(leaf) in names:
                raise ShardirError(
                    f"{names[id(leaf)]!r} is a {type(leaf).__name__}, which can only be frozen; "
                    "call requires_grad_(False) on it, and train adapters"
                )

    def _differentiate(
        self, roots: list[torch.Tensor], seeds: Sequence[Any], states: Sequence[ModelTensor]
    ) -> None:
        """Runs the backward pass from `roots`, and notes the gradients of `states`."""
        outside = [tensor for tensor, _ in self.recorder.captured.values()]
        self.saved_gradients.clear([*roots, *outside], unless=self.recorder.owns)
        self.origins.backward = True
        with without_autocast():
            # The graph is retained, since that of an outside tensor is not ours to free.
            torch.autograd.backward(roots, seeds, retain_graph=True)
        for state in states:
            # A closure may hold the parameter itself, which then gets a part of the gradient.
            proxy = self.proxies[state.name]
            if parts := [leaf.grad for leaf in (proxy, state.tensor) if leaf.grad is not None]:
                total = sum(parts[1:], parts[0])
                self.trace.gradients[state.name] = self.recorder.read(total.to(proxy.dtype))

    def _seed(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of the loss: 1, or under fp16 the loss scale."""
        if self.job.precision != torch.float16:
            return torch.ones((), dtype=loss.dtype, device=loss.device)
        scale = self.recorder.input(Meta.dense((), torch.float32), loss.device)
        self.trace.loss_scale = self.recorder.inputs[-1]
        return scale.to(loss.dtype)

    def _note_write(self, state: ModelTensor) -> None:
        """Notes a state's new value, if the model changed it in place or assigned another."""
        proxy = self.proxies[state.name]
        before = self.first_values[state.name]
        in_places = (table.get(key) for table, key in state.places)
        current = next((tensor for tensor in in_places if tensor is not proxy), proxy)
        if current is None or Meta.of(current).shape != before.meta.shape:
            if state.role != "constant":
                raise ShardirError(
                    f"the forward pass changes the shape of {state.name!r}; state keeps its shape"
                )
            self.replaced.add(state.name)
        elif (after := self.recorder.read(current)) is not before:
            if state.part:
                raise ShardirError(f"the forward pass changes the quantized weight {state.name!r}")
            if state.name in self.trace.gradients:
                raise ShardirError(
                    f"the forward pass changes the trained parameter {state.name!r}; "
                    "compute a changed copy in place of writing to it"
                )
            self.trace.writes[state.name] = after
