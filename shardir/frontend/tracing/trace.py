"""One trace of a model's forward and backward pass."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardir.errors import ShardirError, ShardirWarning
from shardir.frontend.tracing.effects import Attributes, PythonGenerators
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.recorder import Recorder, ValueDependence
from shardir.frontend.tracing.sources import Origins, error_from
from shardir.frontend.tracing.tape import Call, Value
from shardir.interop import trees
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta

Loss = Callable[[torch.nn.Module, Any], Any]


@dataclass(frozen=True)
class Job:
    """What to trace. Without `trained`, the names of the parameters that the optimizer holds, it is forward only."""

    model: torch.nn.Module
    states: Sequence[ModelTensor]
    batch: Any
    loss: Loss | None
    trained: Collection[str] | None
    precision: torch.dtype | None


@dataclass
class Trace:
    """The tape's inputs and outputs. Buffers and the batch enter rounded, if the job has a precision."""

    states: dict[str, Value] = field(default_factory=dict)
    batch: list[Value] = field(default_factory=list)
    loss_scale: Value | None = None
    outputs: list[Value] = field(default_factory=list)
    output_tree: trees.Tree = field(default_factory=dict)
    gradients: dict[str, Value] = field(default_factory=dict)
    writes: dict[str, Value] = field(default_factory=dict)
    draws: list[Call] = field(default_factory=list)
    changed_attributes: list[str] = field(default_factory=list)


def trace(job: Job) -> Trace:
    """Leaves the model and every generator as they were.

    The model first runs as it does eagerly. Libraries skip their value-dependent shortcuts under
    `torch.compiler.is_compiling()`, along with useful ones such as `is_causal`, so that is the second try.
    """
    generators = PythonGenerators(job.model)
    try:
        try:
            traced = _Tracer(job).run(compiling=False)
        except ValueDependence:
            traced = _Tracer(job).run(compiling=True)
        if generators.drawn_from():
            generators.refuse_draw(lambda: _Tracer(job).run(compiling=True))
    finally:
        generators.restore()
    if names := traced.changed_attributes:
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        advice = "the model's Python runs only once, so steps will not change them; keep state in buffers"
        warnings.warn(f"the forward pass changes the attributes {listed}, but {advice}", ShardirWarning, stacklevel=3)
    return traced


class _Tracer:
    def __init__(self, job: Job) -> None:
        self.job, self.trace = job, Trace()
        self.origins = Origins(job.model)
        self.recorder = Recorder(self.origins)
        self.proxies: dict[str, torch.Tensor] = {}

    def run(self, *, compiling: bool) -> Trace:
        attributes = Attributes(self.job.model)
        try:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False), self.origins.following():
                self.recorder.draws.start()
                with internals.traceable(compiling=compiling), torch.set_grad_enabled(self.job.trained is not None):
                    self._step()
            self.trace.changed_attributes += sorted(attributes.changed())
        except Exception as error:
            raise self.origins.placed(self.recorder.refusal or error_from(error))  # noqa: B904
        finally:
            attributes.restore()
        if self.recorder.refusal:
            raise self.recorder.refusal
        self.trace.draws = self.recorder.draws.of_step()
        return self.trace

    def _step(self) -> None:
        job, (tensors, tree) = self.job, trees.flatten(self.job.batch)
        batch = trees.unflatten(tree, [self._input(tensor) for tensor in tensors])
        self.trace.batch = list(self.recorder.inputs)
        for state in job.states:
            self._proxy(state)
        with self.recorder.recording():
            output = job.loss(job.model, batch) if job.loss else trees.call(job.model, batch)
            if job.trained is not None:
                output = self._backward(_loss_in(output, given=job.loss is not None), job.trained)
        outputs, self.trace.output_tree = trees.flatten(output, lossy=True)
        self.trace.outputs = list(map(self.recorder.read, outputs))
        for state in job.states:
            self._note_write(state)

    def _input(self, like: torch.Tensor) -> torch.Tensor:
        dtype = self.job.precision if self.job.precision and like.is_floating_point() else like.dtype
        return self.recorder.input(Meta.like(like, dtype))

    def _proxy(self, state: ModelTensor) -> None:
        tensor = self.proxies[state.name] = self._input(state.tensor)
        self.recorder.proxies[id(state.tensor)] = tensor
        self.trace.states[state.name] = self.recorder.inputs[-1]
        if state.role == "parameter":
            internals.mark_as_parameter(tensor.requires_grad_(state.tensor.requires_grad))
            for hook in internals.gradient_hooks(state.tensor) if tensor.requires_grad else ():
                tensor.register_hook(hook)
        for table, key in state.places:
            table[key] = tensor

    def _backward(self, loss: torch.Tensor, trained: Collection[str]) -> torch.Tensor:
        states = [state for state in self.job.states if state.name in trained and state.tensor.requires_grad]
        if not states or not loss.requires_grad:
            raise ShardirError("the loss depends on none of the optimizer's parameters that require a gradient")
        # A closure may hold a parameter itself, and autograd then sees that and not its stand-in.
        leaves = [(state.name, self.proxies[state.name]) for state in states]
        leaves += [(state.name, state.tensor) for state in states if id(state.tensor) in self.recorder.captured]
        self.origins.backward = True
        gradients = torch.autograd.grad(loss, [leaf for _, leaf in leaves], self._seed(loss), allow_unused=True)
        totals: dict[str, torch.Tensor] = {}
        for (name, _), gradient in zip(leaves, gradients, strict=True):
            if gradient is not None:
                totals[name] = totals[name] + gradient if name in totals else gradient
        self.trace.gradients = {name: self.recorder.read(g.to(self.proxies[name].dtype)) for name, g in totals.items()}
        return loss

    def _seed(self, loss: torch.Tensor) -> torch.Tensor:
        if self.job.precision != torch.float16:
            return torch.ones((), dtype=loss.dtype)
        scale = self.recorder.input(Meta.dense((), torch.float32))
        self.trace.loss_scale = self.recorder.inputs[-1]
        return scale.to(loss.dtype)

    def _note_write(self, state: ModelTensor) -> None:
        """A module may change a buffer in place, or assign it another tensor."""
        proxy, before = self.proxies[state.name], self.trace.states[state.name]
        now = next((table.get(key) for table, key in state.places if table.get(key) is not proxy), proxy)
        if now is None or now.shape != before.meta.shape:
            if state.role != "constant":
                raise ShardirError(f"the forward pass changes the shape of {state.name!r}; state keeps its shape")
            self.trace.changed_attributes.append(state.name)
        elif (after := self.recorder.read(now)) is not before:
            if state.name in self.trace.gradients:
                raise ShardirError(
                    f"the forward pass changes the trained parameter {state.name!r}; "
                    "compute a changed copy in place of writing to it"
                )
            self.trace.writes[state.name] = after


def _loss_in(output: Any, *, given: bool) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point():
        return loss.reshape(())
    tensor = isinstance(loss, torch.Tensor)
    found = (
        f"a {loss.dtype} tensor of shape {list(loss.shape)}" if tensor else f"a {type(output).__name__} with no loss"
    )
    advice = "" if given else "; put labels in the batch if the model takes them, or pass loss=fn(model, batch)"
    raise ShardirError(
        f"the loss must be a floating-point scalar, but {'loss=' if given else 'the model'} returned {found}{advice}"
    )
