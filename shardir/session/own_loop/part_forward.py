"""What runs a submodule that the Python of a broken call has called: see `session/breaks/`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardir.eager.live.tensor import LiveTensor
from shardir.frontend.tracing.calls import CallRequest
from shardir.interop import trees
from shardir.interop.private.autograd import has_saved_tensors_hooks, is_in_backward
from shardir.session.arguments.objects import put_together
from shardir.session.autograd.invocation import Invocation
from shardir.session.breaks.second_order import cannot_repeat, gradients_with_graph
from shardir.session.breaks.source import SourcePart, name_in
from shardir.session.local.batch import LocalBatch
from shardir.session.local.call import LocalCall
from shardir.session.own_loop.first_layouts import plan_for_part
from shardir.session.own_loop.forward import DistributedForward, Found
from shardir.session.own_loop.loop import Loop
from shardir.session.own_loop.python_calls import Callers
from shardir.session.request import Request
from shardir.session.traces.forward_source import Arguments, arguments_of, call_with
from shardir.session.traces.untraceable import SHORT_PATIENCE
from shardir.support.errors import ShardirError


class PartForward(DistributedForward):
    """Runs each call as a program over the part's own state, or else breaks in its turn."""

    def __init__(
        self, loop: Loop, module: torch.nn.Module, forward: Callable[..., Any], ends_call: bool
    ) -> None:
        """With `ends_call`, its outputs are those of the broken call itself."""
        source = SourcePart(loop.session, module, forward, loop.options)
        plan = plan_for_part(loop.options.plan, loop.session.model, module)
        source.options = replace(source.options, plan=plan)
        super().__init__(module, loop, source=source, forward=forward)
        self._is_layer = any(map(str.isdigit, name_in(loop.session.model, module).split(".")))
        self._untraceable.patience = SHORT_PATIENCE
        self._ends_call = ends_call
        self._callers = Callers()
        self._is_caught = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        with loop.breaks.budget.python.not_watching(), loop.fallback.precision.suspended():
            if not self._session.live.has_stand_ins():
                return self._session.run(self._request(arguments_of(args, kwargs)))
        return self._forward(*args, **kwargs)

    def _request(self, arguments: Arguments) -> Request[LocalCall, Any]:
        self._source.mesh = self._session.state.mesh
        self._session.sync()
        choose = partial(self._choose, arguments)
        return Request("forward", arguments, choose, awaits_update=torch.is_grad_enabled())

    def _call_request(self, batch: Arguments) -> CallRequest:
        if not is_in_backward():  # where a checkpoint repeats the call without its callers
            self._is_caught = self._callers.may_catch()
        request = super()._call_request(batch)
        return request._replace(returns_to_python=not self._ends_call, is_caught=self._is_caught)

    def _run_python(self, arguments: Arguments, reason: ShardirError) -> Any:
        code = getattr(inspect.unwrap(self._forward), "__code__", None)
        if code and not reason.where:  # it is about the call as a whole
            reason = ShardirError(reason.message, f"{code.co_filename}:{code.co_firstlineno}")
        return self._python.run_as_part(arguments, reason)

    def _run_trace(self, found: Found, arguments: Arguments, rows: LocalBatch | None) -> Any:
        self._loop.breaks.programs_run += 1
        leaves = found.selection.leaves
        self._loop.fallback.precision.note_rounded([leaves[at] for at in found.call.rounded])
        if any(found.call.differentiable):
            found = _with_own_inputs(found)
        result = super()._run_trace(found, arguments, rows)
        # Before and after its layers, an encoder reorders its rows. That needs them all, and on a
        # live tensor it would also need a program for each new size.
        is_reordered = self._loop.breaks.is_encoding and not self._is_layer
        return (
            _Gathered.apply(result) if is_reordered and isinstance(result, LiveTensor) else result
        )

    def _invoke(self, invocation: Invocation, found: Found, arguments: Arguments) -> Any:
        invocation.with_graph = partial(self._with_graph, found)
        result = super()._invoke(invocation, found, arguments)
        if has_saved_tensors_hooks():  # the caller has asked to keep no activations here
            invocation.drop_activations()
        return result

    def _with_graph(
        self, found: Found, is_repeatable: bool, *tensors: Sequence[Any]
    ) -> Sequence[torch.Tensor | None]:
        if not is_repeatable or found.objects:
            raise cannot_repeat(self._module, "draws random numbers or changes state")
        if self._loop.options.precision:
            raise cannot_repeat(self._module, "has rounded its weights for precision=")
        call = partial(call_with, self._forward, put_together(dict(found.batch), []))
        with self._loop.breaks.without_parts():
            return gradients_with_graph(self._module, call, *tensors)


class _Gathered(torch.autograd.Function):
    """Makes a live tensor an ordinary one, whose gradient goes back to it."""

    @staticmethod
    def forward(ctx: Any, tensor: LiveTensor) -> torch.Tensor:
        return tensor.full_tensor()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:  # pyright: ignore
        return gradient


def _with_own_inputs(found: Found) -> Found:
    """Returns the call with copies of its tensors.

    A program may read any input in its backward pass. But Python may write to one that eager PyTorch
    would not have saved, as `x += frozen(x)` does.
    """
    tensors = {id(each): each for each in found.selection.leaves}
    copies = {key: tensor.clone() for key, tensor in tensors.items()}
    leaves = [copies[id(each)] for each in found.selection.leaves]
    batch = trees.map_tensors(found.batch, lambda _, tensor: copies[id(tensor)])
    return found._replace(selection=found.selection._replace(leaves=leaves), batch=batch)
