"""One trace of a model's forward and backward pass."""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from shardir.dialects.dist.origin import Origin, Phase
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.surroundings import Surroundings, surroundings_of
from shardir.frontend.guards.watch import Watch
from shardir.frontend.tracing.attention import fused_attention
from shardir.frontend.tracing.calls import CallRequest, TracedCall, traced_call
from shardir.frontend.tracing.devices import HOST, tracing_on
from shardir.frontend.tracing.gradients import SavedGradients, leaves_behind
from shardir.frontend.tracing.losses import loss_and_metrics, loss_of_model
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.precision import MixedPrecisionRecorder
from shardir.frontend.tracing.raw_memory import is_in_an_array, watching_raw_memory
from shardir.frontend.tracing.readings import Reading
from shardir.frontend.tracing.sources import Origins, error_from
from shardir.frontend.tracing.tape import RecordedCall, Value, now
from shardir.frontend.tracing.tiled_heads import TiledHeads
from shardir.frontend.tracing.variables import Variables
from shardir.interop import trees
from shardir.interop.autocast import without_autocast
from shardir.interop.private import tracing as internals
from shardir.interop.private.reference_code import prefer_reference_code, without_kernels
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.tracing import Meta
from shardir.interop.private.transformers_tracing import reporting_as_fake, summing_experts_at_once
from shardir.interop.private.trl_tracing import unchunked_log_probabilities
from shardir.support.errors import ShardirError, ShardirWarning

Loss = Callable[[torch.nn.Module, Any], Any]


@dataclass(frozen=True)
class Job:
    """What to trace."""

    model: torch.nn.Module
    states: Sequence[ModelTensor]
    batch: Any
    loss: Loss | None
    """Runs in place of the model's call."""
    trained: Collection[str] | None
    """The names of the parameters that the optimizer holds. None traces the forward pass only."""
    precision: torch.dtype | None
    eval_mode: bool = False
    """Whether to call `model.eval()` first. Its effects last only as long as the trace."""
    on_scope: Callable[[Scope], None] | None = None
    """Is told what each run could read, even one that fails."""
    variables: Variables = field(default_factory=Variables)
    call: CallRequest | None = None
    """For a call in the user's own loop, where `loss` gives the model's outputs."""
    device: torch.device = HOST
    """Where the step runs. The model finds its weights and its batch there."""


@dataclass
class Trace:
    """The inputs and the outputs of a tape."""

    states: dict[str, Value] = field(default_factory=dict)
    batch: list[Value] = field(default_factory=list)
    loss_scale: Value | None = None
    outputs: list[Value] = field(default_factory=list)
    output_tree: trees.Tree = field(default_factory=dict)
    metrics: list[Value] = field(default_factory=list)
    metrics_tree: trees.Tree | None = None
    gradients: dict[str, Value] = field(default_factory=dict)
    writes: dict[str, Value] = field(default_factory=dict)
    """The new value of each state that the model changes."""
    draws: list[RecordedCall] = field(default_factory=list)
    outside: list[tuple[torch.Tensor, Value]] = field(default_factory=list)
    """The tensors that it read and that are neither the model's state nor in the batch, such as a teacher's."""
    stored: list[Value] = field(default_factory=list)
    """The tensors that it leaves in Python objects."""
    readings: list[Reading] = field(default_factory=list)
    call: TracedCall | None = None
    default_tiles: dict[str, int] = field(default_factory=dict)
    """By the module of a head: the number of tiles that one device would need."""
    surroundings: Surroundings = field(init=False)

    @property
    def results(self) -> list[Value]:
        gradients = [
            *self.gradients.values(),
            *(self.call.input_gradients.values() if self.call else ()),
        ]
        return [*self.outputs, *self.metrics, *self.stored, *gradients, *self.writes.values()]

    def kept(self, exact: bool) -> list[Value]:
        """All that a program must compute. With exact random numbers, an unused random op still moves the generator."""
        return [
            *self.results,
            *(value for call in self.draws if exact for value in call.results if value),
        ]


def roots_of(model: torch.nn.Module, loss: Loss | None) -> dict[str, Any]:
    """The objects from which a trace can reach Python state, beside global variables."""
    return {"model": model, "loss": loss}


def trace(job: Job) -> Trace:
    """Runs the job on tensors with no data. Leaves all Python state and every random generator as they were."""
    prefer_reference_code()
    tracer = _Tracer(job)
    traced = tracer.run()
    if kept := tracer.better_unrounded():
        traced = _trace_unrounded(job, kept) or traced
    return traced


def _trace_unrounded(job: Job, kept: Collection[str]) -> Trace | None:
    try:
        return _Tracer(job, kept).run()
    except ShardirError as error:
        names = ", ".join(sorted(kept))
        message = f"precision= rounds {names} to {job.precision}, because the model fails otherwise: {error}"
        warnings.warn(message, ShardirWarning, stacklevel=4)
        return None


class _Tracer:
    """One run of a job. `kept` names the buffers and arguments that the job's precision does not round."""

    def __init__(self, job: Job, kept: Collection[str] = ()) -> None:
        self.job, self.trace = job, Trace()
        self.origins = Origins(job.model)
        self.heads = TiledHeads(job.model, self.origins, self.trace.default_tiles)
        self.mixed = (
            MixedPrecisionRecorder(self.origins, job.device, job.precision, kept)
            if job.precision
            else None
        )
        self.recorder = self.mixed or Functionalizer(self.origins, job.device)
        self.recorder.readings = None if job.variables.stands_alone else self.trace.readings
        self.saved_gradients = SavedGradients()
        self.proxies: dict[str, torch.Tensor] = {}
        self.first_values: dict[str, Value] = {}
        self.watch = Watch(roots_of(job.model, job.loss))
        walk = weakref.proxy(self.watch.walk)  # the recorder outlives the run; see `_release`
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
            self._release()
        self.trace.draws = self.recorder.draws.of_step()
        return self.trace

    def _release(self) -> None:
        """A traced tensor leads back to the recorder through C++, where the collector cannot follow a cycle."""
        self.recorder.proxies.clear()
        self.recorder.captured.clear()

    def better_unrounded(self) -> set[str]:
        """After `run`: what it rounded although no layer reads it, or although the model accumulates in it."""
        if self.mixed is None:
            return set()
        written = {
            name
            for name in self.trace.writes
            if self.first_values[name] is not self.trace.states[name]
        }
        return written | self.mixed.entries_that_feed_no_layer(
            [*self.trace.outputs, *self.trace.metrics]
        )

    def _record(self) -> None:
        try:
            with ExitStack() as stack:
                self._enter_modes(stack)
                self._step(self._prepare())
        except Exception as error:
            raise self.origins.placed(self.recorder.refusal or error_from(error))  # noqa: B904
        if self.recorder.refusal:
            raise self.recorder.refusal

    def _note_surroundings(self) -> None:
        """Once the model has its own tensors again, whatever else differs from before is an effect of the step."""
        for state in self.job.states:
            for table, key in () if state.name in self.replaced else state.places:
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
        stack.enter_context(
            torch.autograd.set_detect_anomaly(False)
        )  # it would read the gradients' values
        stack.enter_context(
            torch.set_grad_enabled(
                self.job.trained is not None or bool(self.job.call and self.job.call.with_grad)
            )
        )
        stack.enter_context(internals.traceable())
        stack.enter_context(watching_raw_memory(self.recorder))
        stack.enter_context(fused_attention())
        stack.enter_context(without_kernels())
        stack.enter_context(reporting_as_fake(self.recorder.has_no_values))
        stack.enter_context(summing_experts_at_once())
        stack.enter_context(unchunked_log_probabilities(self.heads.computing))
        stack.enter_context(self.saved_gradients)
        if self.mixed:
            stack.enter_context(self.mixed.rounding_arguments(self.job.model))
        stack.enter_context(self.origins.following())
        self.recorder.draws.start(self.job.device)

    def _prepare(self) -> Any:
        """Replaces the model's tensors by proxies, and returns a batch of proxies."""
        batch = self._batch_proxy()
        for state in self.job.states:
            self._install_proxy(state)
        self.saved_gradients.clear(state.tensor for state in self.job.states)
        if self.job.eval_mode:
            # An override of `train` may ask for the weights' device, swap kernels or merge adapters into the weights.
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
            if self.job.trained is None:
                output = (
                    self.job.loss(self.job.model, batch)
                    if self.job.loss
                    else trees.call(self.job.model, batch)
                )
            else:
                output = self._loss(batch)
                self._backward(output, self.job.trained)
        self.trace.outputs, self.trace.output_tree = self._flattened(output)
        for state in self.job.states:
            self._note_write(state)

    def _call(self, batch: Any, request: CallRequest) -> None:
        assert self.job.loss is not None
        leaves = trees.flatten(batch)[0]
        inputs = {index: leaves[index].requires_grad_() for index in request.inputs}
        with self.recorder.recording(), self.watch.running():
            result = self.job.loss(self.job.model, batch)
        if any(
            self.recorder.read(leaf) is not first
            for leaf, first in zip(leaves, self.trace.batch, strict=True)
        ):
            raise ShardirError("the model changes a tensor among its arguments in place")
        call = self.trace.call = traced_call(
            result, request, self.recorder, list(self.watch.walk.index)
        )
        outputs, call.turn = call.templates.computed, now()
        self.trace.outputs = list(map(self.recorder.read, outputs))
        trained = [state for state in self.job.states if state.tensor.requires_grad]
        reached = {id(leaf) for leaf in leaves_behind(outputs)}
        call.parameters = tuple(
            s.name for s in trained if {id(s.tensor), id(self.proxies[s.name])} & reached
        )
        if call.seeded:
            roots = [outputs[index] for index in call.seeded]
            seeds = [
                self.recorder.input(Meta.dense(Meta.of(root).shape, root.dtype), root.device)
                for root in roots
            ]
            call.seeds = self.recorder.inputs[-len(seeds) :]
            with self.recorder.recording(), self.watch.running():
                self._differentiate(roots, seeds, trained)
            call.parameters = tuple(dict.fromkeys([*call.parameters, *self.trace.gradients]))
            call.input_gradients = {
                i: self.recorder.read(x.grad) for i, x in inputs.items() if x.grad is not None
            }
        for state in self.job.states:
            self._note_write(state)

    def _flattened(self, output: Any) -> tuple[list[Value], trees.Tree]:
        tensors, tree = trees.flatten(output, lossy=True, marks_host=self.job.device != HOST)
        return list(map(self.recorder.read, tensors)), tree

    def _batch_proxy(self) -> Any:
        batch, variables = self.job.batch, self.job.variables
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
        proxy = self.recorder.input(Meta.like(state.tensor, state.dtype(self.job.precision)))
        self.trace.states[state.name] = self.recorder.inputs[-1]
        if state.role == "parameter":
            internals.mark_as_parameter(proxy.requires_grad_(state.tensor.requires_grad))
            for hook in (
                internals.gradient_hooks(state.tensor)
                if proxy.requires_grad and not self.job.call
                else ()
            ):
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

    def _loss(self, batch: Any) -> torch.Tensor:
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
        self.origins.backward = True
        self._differentiate([loss], [self._seed(loss)], states)

    def _differentiate(
        self, roots: list[torch.Tensor], seeds: Sequence[Any], states: Sequence[ModelTensor]
    ) -> None:
        outside = [tensor for tensor, _ in self.recorder.captured.values()]
        self.saved_gradients.clear([*roots, *outside], unless=self.recorder.owns)
        self.origins.backward = True
        with without_autocast():
            torch.autograd.backward(
                roots, seeds, retain_graph=True
            )  # an outside tensor's graph is not ours to free
        for state in states:
            # A closure may hold the parameter itself, and autograd then reaches that as well as its proxy.
            proxy = self.proxies[state.name]
            if parts := [leaf.grad for leaf in (proxy, state.tensor) if leaf.grad is not None]:
                self.trace.gradients[state.name] = self.recorder.read(
                    sum(parts[1:], parts[0]).to(proxy.dtype)
                )

    def _seed(self, loss: torch.Tensor) -> torch.Tensor:
        """The gradient of the loss: 1, or under fp16 the loss scale."""
        if self.job.precision != torch.float16:
            return torch.ones((), dtype=loss.dtype, device=loss.device)
        scale = self.recorder.input(Meta.dense((), torch.float32), loss.device)
        self.trace.loss_scale = self.recorder.inputs[-1]
        return scale.to(loss.dtype)

    def _note_write(self, state: ModelTensor) -> None:
        """A module may change a buffer in place, or assign it another tensor."""
        proxy, before = self.proxies[state.name], self.first_values[state.name]
        current = next(
            (table.get(key) for table, key in state.places if table.get(key) is not proxy), proxy
        )
        if current is None or Meta.of(current).shape != before.meta.shape:
            if state.role != "constant":
                raise ShardirError(
                    f"the forward pass changes the shape of {state.name!r}; state keeps its shape"
                )
            self.replaced.add(state.name)
        elif (after := self.recorder.read(current)) is not before:
            if state.name in self.trace.gradients:
                raise ShardirError(
                    f"the forward pass changes the trained parameter {state.name!r}; "
                    "compute a changed copy in place of writing to it"
                )
            self.trace.writes[state.name] = after
