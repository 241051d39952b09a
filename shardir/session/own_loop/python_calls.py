"""Runs a call that cannot be traced: as Python around compiled parts, or op by op throughout."""

import traceback
from collections.abc import Callable
from functools import cached_property, partial
from itertools import starmap, takewhile
from types import CodeType, FrameType
from typing import Any

import torch

from shardir.eager.live.tensor import LiveTensor
from shardir.frontend.tracing.raising import may_catch
from shardir.frontend.tracing.sources import is_of_model
from shardir.interop import trees
from shardir.interop.transfers import sent_to
from shardir.session.breaks.source import name_in
from shardir.session.fallback.needs_program import require_no_program, require_not_named
from shardir.session.fallback.op_by_op import OpByOp
from shardir.session.fallback.placing import refusing_layouts
from shardir.session.own_loop.loop import Loop
from shardir.session.traces.forward_source import Arguments, inputs_among
from shardir.support.errors import ShardirError


class PythonCalls:
    """The calls of one module that have no program. A fault in them is raised as on one device."""

    def __init__(self, module: torch.nn.Module, forward: Callable[..., Any], loop: Loop) -> None:
        self.op_by_op = OpByOp(module, forward, loop.fallback)
        self._module = module
        self._loop = loop
        self._breaks = loop.breaks
        self._two_steps = loop.session.libraries.two_steps(module, forward)

    def run(self, arguments: Arguments, reason: ShardirError) -> Any:
        """Runs a call of the whole model, and remarks on that once a place. Collective.

        It raises if an option would have no effect.
        """
        self._breaks.outline.note_python(self._module, reason)
        if torch.is_grad_enabled() and not self.runs_in_two_steps(arguments):
            self.op_by_op.shard_gradients()
        has_parts = False
        if self._breaks.can_break(self._module):
            self._require(reason, has_parts=True)
            before = self._breaks.programs_run
            result = self._with_parts(arguments, reason, self._on_split_inputs)
            has_parts = self._breaks.programs_run > before
            self._require(reason, has_parts)
        else:
            result = self.op_by_op.call_if_allowed(arguments, reason)
        self._loop.fallback.remark(reason, has_parts)
        return result

    def run_as_part(self, arguments: Arguments, reason: ShardirError) -> Any:
        """Runs a call that the Python of another has made, whose arguments are placed already."""
        self._breaks.outline.note_python(self._module, reason)
        before = self._breaks.programs_run
        call = partial(self.op_by_op.call_as_it_is, shares_generators=not self._breaks.is_running)
        result = self._with_parts(arguments, reason, call)
        self._loop.fallback.remark(reason, self._breaks.programs_run > before)
        return result

    def runs_in_two_steps(self, arguments: Arguments) -> bool:
        """Returns whether the model's library can take what cannot be traced out of this call."""
        is_possible = self._two_steps is not None and self._breaks.can_break(self._module)
        if not is_possible or self._loop.options.inputs:
            return False
        return self._two_steps is not None and self._two_steps.applies(arguments)

    def _with_parts(
        self, arguments: Arguments, reason: ShardirError, call: Callable[[Arguments], Any]
    ) -> Any:
        with self._breaks.running_python(self._module), refusing_layouts(reason):
            if self.runs_in_two_steps(arguments):
                # The integers stay whole, since Python reads them and each part cuts its own.
                return self._in_two_steps.call_as_it_is(
                    trees.map_tensors(arguments, self._readable)
                )
            if torch.is_grad_enabled():
                require_not_named(self._loop.options, self._name, reason)
            return call(arguments)

    def _on_split_inputs(self, arguments: Arguments) -> Any:
        return self.op_by_op.call(arguments, inputs_among(self._loop.options.inputs, arguments))

    def _readable(self, _: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, LiveTensor):
            return sent_to(self._loop.session.world.device, tensor)
        return tensor if tensor.is_floating_point() else tensor.full_tensor()

    def _require(self, reason: ShardirError, has_parts: bool) -> None:
        options = self._loop.options
        asked = options if torch.is_grad_enabled() else options.for_evaluation()
        require_no_program(asked, self._loop.session.backend, reason, has_parts)

    @cached_property
    def _in_two_steps(self) -> OpByOp:
        assert self._two_steps is not None
        breaks = self._breaks
        part = breaks.new_part(self._module, self._two_steps.second, ends_call=True)
        second = breaks.encoding(False)(part)
        both = breaks.encoding(True)(self._two_steps.both(second))
        return OpByOp(self._module, both, self._loop.fallback)

    @cached_property
    def _name(self) -> str:
        return name_in(self._loop.session.model, self._module)


class Callers:
    """The places in the Python of broken calls from which one part is called."""

    def __init__(self) -> None:
        self._may_catch: dict[tuple[int, CodeType, int], bool] = {}

    def may_catch(self) -> bool:
        """Returns whether the running broken call may catch the part's exception, and go on."""
        stack = (frame for frame, _ in traceback.walk_stack(None))
        inside = takewhile(lambda frame: frame.f_code is not PythonCalls.run.__code__, stack)
        return any(starmap(self._may_catch_in, enumerate(filter(is_of_model, inside))))

    def _may_catch_in(self, depth: int, frame: FrameType) -> bool:
        place = depth, frame.f_code, frame.f_lasti
        if place not in self._may_catch:
            self._may_catch[place] = may_catch(frame)
        return self._may_catch[place]
