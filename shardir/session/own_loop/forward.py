"""What takes the place of a distributed model's `forward`."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.axes import AxisRole
from shardir.frontend.tracing.calls import CallRequest, TracedCall
from shardir.frontend.tracing.sources import error_here
from shardir.interop import trees
from shardir.interop.private.autograd import is_in_torch_func, is_jit_tracing
from shardir.interop.private.tracing import is_recording
from shardir.session.agreement import batch_details, trace_details
from shardir.session.arguments.objects import taken_apart
from shardir.session.autograd.expectations import Expectations
from shardir.session.autograd.invocation import Invocation
from shardir.session.local.batch import LocalBatch
from shardir.session.local.call import LocalCall
from shardir.session.local.row_dims import RowDims
from shardir.session.model_session import Prepared
from shardir.session.nesting import Caller
from shardir.session.own_loop.copies import ForwardOfCopy
from shardir.session.own_loop.loop import Loop
from shardir.session.own_loop.python_calls import PythonCalls
from shardir.session.request import Choice, Details, Request
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.forward_source import Arguments, SourceForward, arguments_of
from shardir.session.traces.source import Mode
from shardir.session.traces.untraceable import SHORT_PATIENCE, Untraceable
from shardir.session.wrappers import refuse_if_wrapper
from shardir.support.errors import ShardirError

MAX_TRACES_WITH_OBJECTS = 12
"""For one set of argument names. A KV cache that needs more has a size that cannot be symbolic."""


class Found(NamedTuple):
    """The trace for one call, with the arguments in the form that the trace takes."""

    request: CallRequest
    selection: Selection
    traces: TraceCache
    batch: Arguments
    objects: list[Any]
    """Those that were taken apart to make `batch`, such as a KV cache."""
    passed: Mapping[int, torch.Tensor]
    """The caller's tensors that the call returns as they are, by their positions as outputs."""

    @property
    def call(self) -> TracedCall:
        assert self.selection.guard.call is not None
        return self.selection.guard.call


class DistributedForward:
    """Runs each call of a module as a compiled program, or op by op if it cannot be traced.

    The module is the distributed model, or a whole model inside it.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loop: Loop,
        distribute_copy: Callable[[torch.nn.Module], object] | None = None,
        *,
        source: SourceForward | None = None,
        forward: Callable[..., Any] | None = None,
    ) -> None:
        """`distribute_copy` distributes a deep copy of the module in the same way.

        A part has a `source` and a `forward` of its own.
        """
        self._forward: Callable[..., Any] = forward or module.forward
        functools.update_wrapper(self, self._forward, updated=())  # trainers read the signature
        self._module = module
        self._loop = loop
        self._session = session = loop.session
        self._distribute_copy = distribute_copy
        self._python = PythonCalls(module, self._forward, loop)
        self._caller = Caller()

        options = loop.options
        self._source = source or SourceForward(
            session.model, self._forward, options, session.world.device, session.state.mesh
        )
        self._untraceable = Untraceable(self._source)
        self._row_dims = RowDims(self._source)
        self._traces: dict[bool, TraceCache] = {}
        """By whether a call has objects, since generating has other shapes than training."""
        self._compiles_with_objects: Counter[tuple[int | str, ...]] = Counter()

        mesh = session.state.mesh
        has_stages = mesh.size_for(AxisRole.PIPELINE) > 1
        self._expectations = Expectations(
            session.updater,
            can_pause=not has_stages and options.microbatches in (None, 1),
            may_accumulate=mesh.size_for(AxisRole.DATA) > 1 and (options.zero or 0) < 2,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the call is compiled already
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_recording():  # by this model's own trace, or by that of a model which calls it
            return self._forward(*args, **kwargs)
        if is_jit_tracing():  # which would crash on live tensors
            raise ShardirError(
                "torch.jit.trace cannot record a distributed model; build a new one, give it this "
                "one's state_dict(), and trace that"
            )
        if is_in_torch_func():
            raise ShardirError(
                "a distributed model cannot run inside a torch.func transform; "
                "use torch.autograd.grad"
            )
        is_inner = self._module is not self._session.model
        breaks = self._loop.breaks
        if is_inner and (part := breaks.part_for(self._module, self._forward, [args, kwargs])):
            return part(*args, **kwargs)
        refuse_if_wrapper(self._module)
        arguments = arguments_of(args, kwargs)
        if self._session.live.has_moved_to(lambda: trees.flatten(arguments, lossy=True)[0]):
            # As after `model.cpu()`: this process holds the model whole.
            return self._forward(*args, **kwargs)
        with self._loop.fallback.precision.suspended():
            return self._session.run(self._request(arguments))

    def _request(self, arguments: Arguments) -> Request[LocalCall, Any]:
        """Brings the state up to date for a call, and describes the call to the session."""
        has_backward = torch.is_grad_enabled()
        self._source.mesh = self._session.state.mesh  # the first call may have chosen it
        if self._session.live.has_stand_ins():
            choose = self._choose_for_stand_ins
        else:
            choose = self._choose
            self._session.sync()
            if has_backward:
                self._loop.held.update()
        share_rows = None
        if self._loop.is_local and self._caller.is_loop():
            share_rows = functools.partial(LocalCall, arguments, self._session, self._module)
        choose = functools.partial(choose, arguments)
        return Request("forward", arguments, choose, share_rows, awaits_update=has_backward)

    def _choose(self, arguments: Arguments, local: LocalCall | None) -> Choice[Any]:
        found = self._find(local.template if local else arguments)
        if isinstance(found, ShardirError):
            if self._python.runs_in_two_steps(arguments):  # which is nearly as fast as one
                self._untraceable.patience = SHORT_PATIENCE
            run_whole = functools.partial(self._run_python, reason=found)
            return _op_by_op({"running op by op": True}, run_whole, arguments, local)

        def details() -> Details:
            shared = batch_details(found.batch, local=False) | trace_details(found.selection)
            return {"running op by op": False} | shared

        def run() -> Any:
            result = self._run_trace(found, arguments, local.batch if local else None)
            return self._own_rows(result, found, local) if local else result

        return Choice(details, run)

    def _run_python(self, arguments: Arguments, reason: ShardirError) -> Any:
        return self._python.run(arguments, reason)

    def _own_rows(self, result: Any, found: Found, local: LocalCall) -> Any:
        if found.objects:  # their rows cannot be doubled
            return local.own_rows(result)
        digest = found.selection.guard.digest
        return local.own_rows(result, lambda: self._row_dims.of(digest, result, local.doubled))

    def _choose_for_stand_ins(self, arguments: Arguments, local: LocalCall | None) -> Choice[Any]:
        """Runs a call under `functional_call` op by op.

        Its tensors are not the model's to keep, and may have an autograd graph of their own.
        """
        reason = error_here("other tensors take the place of the model's parameters")
        run_whole = functools.partial(self._python.op_by_op.call_if_allowed, reason=reason)
        return _op_by_op({"other parameters": True}, run_whole, arguments, local)

    def _find(self, arguments: Arguments) -> Found | ShardirError:
        """Returns the trace for a call, or why there is none. It does not communicate."""
        objects: list[Any] = []
        try:
            batch = taken_apart(dict(arguments), objects)
            traces = self._traces_for(batch, objects)
            request = self._call_request(batch)
        except ShardirError as error:
            return error
        selection = self._untraceable.select(traces, batch, Mode(call=request))
        if isinstance(selection, ShardirError):
            return selection
        assert selection.guard.call is not None
        passed = {index: selection.leaves[at] for index, at in selection.guard.call.passed.items()}
        return Found(request, selection, traces, batch, objects, passed)

    def _call_request(self, batch: Arguments) -> CallRequest:
        return self._expectations.request_for(batch)

    def _traces_for(self, batch: Arguments, objects: list[Any]) -> TraceCache:
        has_objects = bool(objects)
        if has_objects and self._compiles_with_objects[tuple(batch)] > MAX_TRACES_WITH_OBJECTS:
            kind = type(objects[0]).__name__
            raise ShardirError(f"its {kind} would need a new program for nearly every call")
        if has_objects not in self._traces:
            self._traces[has_objects] = TraceCache(self._source, batch)
            self._traces[has_objects].is_compiled = self._session.programs.has
        return self._traces[has_objects]

    def _run_trace(self, found: Found, arguments: Arguments, rows: LocalBatch | None) -> Any:
        traces = found.traces
        batch = found.batch
        if found.objects and not traces.is_compiled(found.selection.guard.digest):
            self._compiles_with_objects[tuple(batch)] += 1
        unused = {found.request: found.selection}
        budget = self._loop.breaks.budget
        is_limited = budget.is_on and found.request.with_grad
        share = budget.share_for(self._source, traces, found.call) if is_limited else None

        def prepare(request: CallRequest) -> Prepared:
            """Is called again if the backward pass turns out to need another program."""
            mode = Mode(call=request)
            selection = unused.pop(request, None) or traces.select(batch, mode)
            if share is None:
                return self._session.prepare(traces, selection, batch, mode)
            return budget.prepare(share, selection, batch, mode)

        invocation = Invocation(self._session, self._expectations, found.request, prepare, rows)
        self._loop.breaks.outline.note_program(self._module, invocation.executable.module)
        if share:
            budget.before_run(invocation, share)
        result = self._invoke(invocation, found, arguments)
        if share:
            budget.after_run(invocation, [found.selection.leaves, result])
        return result

    def _invoke(self, invocation: Invocation, found: Found, arguments: Arguments) -> Any:
        return invocation.result(arguments, found.objects, found.passed)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        module, forward = copy.deepcopy((self._module, self._forward), memo)
        if self._distribute_copy is None:
            return forward
        return ForwardOfCopy(module, forward, self._distribute_copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the original `forward`, so that the model loads without shardir."""
        return functools.partial, (type(self._module).forward, self._module)


def _op_by_op(
    details: Details,
    run_whole: Callable[[Arguments], Any],
    arguments: Arguments,
    local: LocalCall | None,
) -> Choice[Any]:
    """Returns the choice to run the model's own Python, which needs the global batch."""

    def run() -> Any:
        return local.own_rows(run_whole(local.whole())) if local else run_whole(arguments)

    return Choice(lambda: details, run)
