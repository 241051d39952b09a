"""The parts of one distributed model, and what has become of each."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from shardir.dialects.dist.axes import AxisRole
from shardir.interop import trees
from shardir.interop.private.autograd import is_in_backward, is_in_torch_func
from shardir.interop.private.module_calls import route_calls
from shardir.interop.private.tracing import is_recording
from shardir.options.definitions import Options
from shardir.session.breaks.budget import Budget
from shardir.session.breaks.outline import Outline
from shardir.session.breaks.routes import Forward, Route
from shardir.session.model_session import ModelSession
from shardir.session.nesting import is_generating

MakePart = Callable[[torch.nn.Module, Forward, bool], Forward]
"""Does the work of `Breaks.new_part`."""

_running: ContextVar["Breaks | None"] = ContextVar("running", default=None)


class Breaks:
    """Makes a part of each submodule that has parameters, when a broken call first reaches it."""

    def __init__(self, session: ModelSession, options: Options, make_part: MakePart | None) -> None:
        """Without `make_part`, a call that cannot be traced runs op by op throughout."""
        self.outline = Outline(session.model)
        self.budget = Budget(session, options)
        self.programs_run = 0
        """Counts the calls of parts that a program has served."""
        self.is_encoding = False
        """Whether the first of a call's two steps is running: see `session/libraries.py`."""
        self._programs = session.programs
        self._prologue_of = session.libraries.prologue_of
        # A stage holds whole layers, which only a program of the whole model can assign.
        has_stages = session.state.mesh.size_for(AxisRole.PIPELINE) > 1
        self._make_part = None if has_stages else make_part
        self._parts: dict[torch.nn.Module, tuple[Forward, Forward]] = {}
        """Each with the `forward` that it was made for."""
        self._routed: set[torch.nn.Module] = set()
        self._last_ran_as_part: set[torch.nn.Module] = set()

    @property
    def is_running(self) -> bool:
        """Whether this thread is in the Python of one of the model's broken calls."""
        return _running.get() is self

    def can_break(self, module: torch.nn.Module) -> bool:
        """Returns whether a call of `module` that has no trace could have parts."""
        has_parts = any(map(_has_parameters, module.children()))
        return self._make_part is not None and has_parts and not is_generating()

    def asks_for_itself(self, module: torch.nn.Module) -> None:
        """Notes that a module's `forward` calls `part_for`, so that it needs no route."""
        self._routed.add(module)

    @contextmanager
    def running_python(self, module: torch.nn.Module) -> Generator[None]:
        """Has the submodules that the block calls run as parts. Collective."""
        is_outermost = not self.is_running and not is_in_backward()
        if is_outermost:
            self._route_below(module)
        if torch.is_grad_enabled():
            self._programs.keep_mesh()
        token = _running.set(self)
        try:
            with self.budget.counting(is_outermost):
                yield
        finally:
            _running.reset(token)

    @contextmanager
    def without_parts(self) -> Generator[None]:
        """Has all submodules that the block calls run op by op."""
        make_part = self._make_part
        self._make_part = None
        try:
            yield
        finally:
            self._make_part = make_part

    @contextmanager
    def encoding(self, is_encoding: bool) -> Generator[None]:
        """Sets `is_encoding` for the block."""
        before = self.is_encoding
        self.is_encoding = is_encoding
        try:
            yield
        finally:
            self.is_encoding = before

    def new_part(
        self, module: torch.nn.Module, forward: Forward, ends_call: bool = False
    ) -> Forward:
        """Returns what runs `forward` as a program over the state of `module`.

        With `ends_call`, its outputs are those of the broken call itself.
        """
        assert self._make_part is not None
        return self._make_part(module, forward, ends_call)

    def part_for(
        self, module: torch.nn.Module, forward: Forward, arguments: object
    ) -> Forward | None:
        """Returns what should run this call of a submodule, or None if `forward` itself should."""
        if self._make_part is None or is_recording() or is_in_torch_func():
            return None
        if not self._is_call_of_part(module, arguments):
            return None
        if module not in self._parts or self._parts[module][0] != forward:
            self._parts[module] = forward, self._after_any_prologue(module, forward)
        return self._parts[module][1]

    def _after_any_prologue(self, module: torch.nn.Module, forward: Forward) -> Forward:
        """Returns a new part, which leaves to Python what begins `forward` and cannot be traced."""
        prologue = self._prologue_of(module, forward)
        if prologue is None:
            return self.new_part(module, forward)
        part = self.new_part(module, prologue.after)
        return lambda *args, **kwargs: part(prologue.run(*args, **kwargs), *args, **kwargs)

    def _is_call_of_part(self, module: torch.nn.Module, arguments: object) -> bool:
        if is_in_backward() and not self.is_running:
            # A checkpoint repeats a call, which must save the same tensors as it did at first.
            return module in self._last_ran_as_part
        # Reading a parametrized weight is a call without tensors.
        is_part = self.is_running and bool(trees.tensors_in(arguments)) and not is_generating()
        if is_part:
            self._last_ran_as_part.add(module)
        else:
            self._last_ran_as_part.discard(module)
        return is_part

    def _route_below(self, module: torch.nn.Module) -> None:
        for each in module.modules():
            if each not in self._routed and each is not module and _has_parameters(each):
                self._routed.add(each)
                route_calls(each, Route(each, self.part_for))


def _has_parameters(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
