"""The `forward` of a distributed model, as something to trace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.guards.scope import Scope
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.calls import CallResult
from shardir.frontend.tracing.variables import Variables
from shardir.interop.private.autograd import without_saved_tensors_hooks
from shardir.interop.private.transformers_tracing import outputs_being_collected
from shardir.options.definitions import Options
from shardir.session.arguments.containers import Containers
from shardir.session.arguments.objects import put_together
from shardir.session.traces.source import Mode, SourceModel

Arguments = Mapping[int | str, Any]
"""The arguments of one call as a batch: `f(x, mask=m)` has `{0: x, "mask": m}`."""


class SourceForward(SourceModel):
    """A model whose "loss" is one call of a `forward`, and which has no optimizer."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        options: Options,
        device: torch.device,
        mesh: Mesh,
    ) -> None:
        super().__init__(model, options, [], partial(_call_for, forward), device, mesh)

    def settings(self, mode: Mode) -> object:
        """Adds what the Python around the call collects from the layers inside it."""
        return super().settings(mode), outputs_being_collected()

    def trace(
        self, batch: Any, mode: Mode, on_scope: Callable[[Scope], None], variables: Variables
    ) -> TracedStep:
        assert mode.call is not None
        options = self.options if mode.call.with_grad else self.options.for_evaluation()
        options = replace(options, inputs=inputs_among(options.inputs, batch))
        # The loop's hooks, such as a checkpoint's around the call, are for the call's own node.
        with without_saved_tensors_hooks():
            return self._trace(batch, options, None, self._loss, mode, on_scope, variables)


def inputs_among(inputs: Mapping[Any, str] | None, batch: Arguments) -> Mapping[Any, str] | None:
    """Returns the entries of `inputs=` that apply to a call, which may lack its labels, say."""
    return inputs and {key: text for key, text in inputs.items() if _argument_of(key) in batch}


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}


def call_with(forward: Callable[..., Any], arguments: Arguments) -> Any:
    """Calls `forward` with what `arguments_of` has made."""
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    positional = (arguments[index] for index in range(len(arguments) - len(keywords)))
    return forward(*positional, **keywords)


def _argument_of(key: Any) -> Any:
    """Returns the argument that a key of `inputs=` is about. A tuple is a path into one."""
    return key[0] if type(key) is tuple else key


def _call_for(forward: Callable[..., Any], _model: object, arguments: Arguments) -> CallResult:
    """Is what a trace runs: the call, with a record of what it does to its arguments."""
    objects: list[Any] = []
    arguments = put_together(dict(arguments), objects)
    containers = Containers(arguments)
    result = call_with(forward, arguments)
    return CallResult(result, objects, containers.changes())
