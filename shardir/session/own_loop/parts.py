"""Calls that the loop makes of a distributed model's submodules. They run op by op."""

from typing import Any

import torch

from shardir.eager.live.tensor import LiveTensor
from shardir.interop import trees
from shardir.interop.private.module_calls import call_of, route_calls
from shardir.interop.private.tracing import is_recording
from shardir.session.fallback.op_by_op import OpByOp
from shardir.session.local.call import LocalCall, own_arguments
from shardir.session.nesting import Caller, Outer, calling_from, is_inside_forward
from shardir.session.own_loop.loop import Loop
from shardir.session.traces.forward_source import Arguments, arguments_of, call_with


def follow_calls_of(module: torch.nn.Module, loop: Loop) -> None:
    """Makes the model's options and `local` hold for a submodule too, if any of them needs that."""
    has_state = next(module.parameters(), next(module.buffers(), None)) is not None
    needs_help = loop.fallback.precision.dtype or loop.is_local or loop.fallback.uncompiled.options
    if has_state and needs_help:
        route_calls(module, _PartCall(module, loop))


class _PartCall:
    """Takes the place of one submodule's `__call__`, hooks included."""

    def __init__(self, module: torch.nn.Module, loop: Loop) -> None:
        self._module = module
        self._loop = loop
        self._call = call_of(module)
        self._caller = Caller()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_recording():
            return self._call(*args, **kwargs)
        arguments = arguments_of(args, kwargs)
        tensors = trees.tensors_in(arguments)
        if not tensors:  # reading a parametrized weight is such a call
            return self._call(*args, **kwargs)
        is_by_loop = self._caller.is_loop()
        if is_inside_forward() and not self._loop.fallback.precision.is_applied:
            # The forward pass may be that of another model, which shares this submodule.
            return self._call(*args, **kwargs)
        self._loop.fallback.uncompiled.note_call_of_part()
        has_live_input = any(isinstance(tensor, LiveTensor) for tensor in tensors)
        is_global = has_live_input or not own_arguments(arguments)
        if self._loop.is_local and is_by_loop and not is_global:
            return self._on_own_rows(arguments)
        with (
            self._loop.fallback.precision.applied(self._module, arguments),
            calling_from(Outer.FORWARD),
        ):
            return call_with(self._call, self._for_recurrent_layer(arguments))

    def _on_own_rows(self, arguments: Arguments) -> Any:
        with self._loop.session.world.in_step(f"a call of {type(self._module).__name__}"):
            local = LocalCall(arguments, self._loop.session, self._module)
            op_by_op = OpByOp(self._module, self, self._loop.fallback)
            return local.own_rows(op_by_op.call(local.whole()))

    def _for_recurrent_layer(self, arguments: Arguments) -> Arguments:
        """Casts an RNN's inputs, since it checks their dtype before it runs any op."""
        dtype = self._loop.fallback.precision.dtype
        if dtype is None or not isinstance(self._module, torch.nn.RNNBase):
            return arguments
        return trees.map_tensors(
            arguments, lambda _, x: x.to(dtype) if x.is_floating_point() else x
        )
