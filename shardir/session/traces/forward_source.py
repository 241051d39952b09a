"""The `forward` of a distributed model, as something to trace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardir.frontend.guards.scope import Scope
from shardir.frontend.traced_step import TracedStep, trace_step
from shardir.frontend.tracing.calls import CallResult
from shardir.frontend.tracing.variables import Variables
from shardir.interop.private.autograd import without_saved_tensors_hooks
from shardir.options.definitions import Options
from shardir.runtime.progress import Progress
from shardir.session.arguments.containers import Containers
from shardir.session.arguments.objects import put_together
from shardir.session.traces.source import Mode, SourceModel

Arguments = Mapping[int | str, Any]
"""Those of one call, as a batch: by position, and then by keyword."""


class SourceCall(SourceModel):
    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        options: Options,
        device: torch.device,
    ) -> None:
        super().__init__(model, options, [], partial(_call_for, forward), device)

    def trace(
        self, batch: Any, mode: Mode, on_scope: Callable[[Scope], None], variables: Variables
    ) -> TracedStep:
        assert mode.call is not None
        options = self.options if mode.call.with_grad else self.options.for_evaluation()
        options = replace(options, inputs=inputs_among(options.inputs, batch))
        with Progress("tracing the model"), without_saved_tensors_hooks():
            trace = partial(
                trace_step,
                follows_outside=True,
                on_scope=on_scope,
                variables=variables,
                call=mode.call,
            )
            return trace(self.model, batch, options, None, self._loss, device=self.device)


def inputs_among(inputs: Mapping[Any, str] | None, batch: Arguments) -> Mapping[Any, str] | None:
    """Returns the entries of `inputs=` that apply to a call. A model may be called with labels and without."""
    return inputs and {
        key: text
        for key, text in inputs.items()
        if (key[0] if type(key) is tuple else key) in batch
    }


def arguments_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **kwargs}


def call_with(forward: Callable[..., Any], arguments: Arguments) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return forward(
        *(arguments[index] for index in range(len(arguments) - len(keywords))), **keywords
    )


def _call_for(forward: Callable[..., Any], _model: object, arguments: Arguments) -> CallResult:
    arguments = put_together(dict(arguments), objects := [])
    containers = Containers(arguments)
    result = call_with(forward, arguments)
    return CallResult(result, objects, containers.changes())
