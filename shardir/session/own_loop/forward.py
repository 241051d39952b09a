"""What takes the place of a distributed model's `forward`."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.axes import AxisRole
from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.sources import error_here
from shardir.interop import trees
from shardir.interop.private.autograd import is_in_torch_func
from shardir.interop.private.tracing import is_recording
from shardir.runtime.executable import Cutter
from shardir.session.agreement import batch_details
from shardir.session.arguments.objects import taken_apart
from shardir.session.autograd.invocation import Invocation
from shardir.session.fallback.op_by_op import OpByOp
from shardir.session.local.batch import LocalBatch
from shardir.session.local.call import LocalCall
from shardir.session.nesting import is_called_by_loop
from shardir.session.own_loop.context import CallContext
from shardir.session.own_loop.copies import ForwardOfCopy
from shardir.session.own_loop.wrappers import refuse_if_wrapper
from shardir.session.same_batch import expect_same_batch
from shardir.session.session import Prepared, trace_details
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.forward_source import Arguments, SourceCall, arguments_of
from shardir.session.traces.source import Mode
from shardir.session.traces.untraceable import Untraceable
from shardir.support.errors import ShardirError

Details = dict[str, object]

MAX_TRACES_WITH_OBJECTS = 12
"""Of one set of argument names. A KV cache that needs more has a size or a number that cannot be symbolic."""


class Attempt(NamedTuple):
    """A call that has a trace."""

    request: CallRequest
    selection: Selection
    traces: TraceCache
    batch: Arguments
    objects: list[Any]


class DistributedForward:
    """Runs a call of `module`, which is the model or a part of it, as a compiled program, or failing that op by op."""

    def __init__(
        self,
        module: torch.nn.Module,
        context: CallContext,
        for_copy: Callable[[torch.nn.Module], object] | None = None,
    ) -> None:
        """`for_copy` distributes a copy of the module in the same way."""
        options = context.options
        self._forward: Callable[..., Any] = module.forward
        functools.update_wrapper(self, self._forward, updated=())  # trainers read the signature
        self.sharded = context.sharded
        self.loss_gradient = torch.ones(())
        self._module = module
        self._context = context
        self._for_copy = for_copy
        self._source = SourceCall(context.model, self._forward, options, context.world.device)
        self._op_by_op = OpByOp(module, self._forward, context)
        self._untraceable = Untraceable(self._source)
        self._traces: dict[bool, TraceCache] = {}
        self._compiles: Counter[tuple[int | str, ...]] = Counter()
        self._can_pause = context.mesh.size_for(
            AxisRole.PIPELINE
        ) == 1 and options.microbatches in (None, 1)
        self._seeded: tuple[int, ...] | None = None
        self._may_accumulate = context.mesh.size_for(AxisRole.DATA) > 1 and (options.zero or 0) < 2
        self._accumulates = True
        self._backwards = 0
        self._updates = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the call is compiled already
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_recording():  # by this model's own trace, or by that of a model which calls it
            return self._forward(*args, **kwargs)
        if is_in_torch_func():
            raise ShardirError(
                "a distributed model cannot run inside a torch.func transform; use torch.autograd.grad"
            )
        refuse_if_wrapper(self._module)
        arguments = arguments_of(args, kwargs)
        if self.sharded.live.has_moved_to(lambda: trees.flatten(arguments, lossy=True)[0]):
            return self._forward(
                *args, **kwargs
            )  # as after `model.cpu()`: this process holds it whole
        is_local = self._context.is_local and is_called_by_loop()
        with self._context.precision.suspended():
            if self.sharded.live.has_stand_ins():
                return self._call_with_stand_ins(arguments, is_local)
            self.sharded.sync()
            if torch.is_grad_enabled():
                self._context.held.update()
            return (
                self._call_on_own_rows(arguments)
                if is_local
                else self._call_on_global_batch(arguments)
            )

    def note_backward(self, seeded: tuple[int, ...]) -> None:
        self._seeded = seeded
        self._backwards += 1

    def _call_on_global_batch(self, arguments: Arguments) -> Any:
        attempt = functools.cache(functools.partial(self._attempt, arguments))
        with self._in_step(arguments, False, lambda: _details(attempt())):
            if isinstance(found := attempt(), Attempt):
                return self._run(found, arguments, None)
            return self._op_by_op.run(arguments, found)

    def _call_on_own_rows(self, arguments: Arguments) -> Any:
        """The trace is for the global shapes, so the ranks can compare it only once they have exchanged their own."""
        with self._in_step(arguments, True, dict):
            local = LocalCall(arguments, self._context, self._module)
            attempt = functools.cache(functools.partial(self._attempt, local.template))
            with self.sharded.world.in_step("its trace", lambda: _details(attempt())):
                if isinstance(found := attempt(), Attempt):
                    return local.own_rows(self._run(found, arguments, local.batch))
                return local.own_rows(self._op_by_op.run(local.whole(), found))

    def _call_with_stand_ins(self, arguments: Arguments, is_local: bool) -> Any:
        """The tensors of `functional_call` are not the model's to keep, and may have a graph of their own."""
        reason = error_here("other tensors take the place of the model's parameters")
        with self._in_step(arguments, is_local, lambda: {"other parameters": True}):
            if not is_local:
                return self._op_by_op.call_if_allowed(arguments, reason)
            local = LocalCall(arguments, self._context, self._module)
            return local.own_rows(self._op_by_op.call_if_allowed(local.whole(), reason))

    @contextmanager
    def _in_step(
        self, arguments: Arguments, is_local: bool, more: Callable[[], Details]
    ) -> Generator[None]:
        """The block of one call. The ranks first compare their batches, their writes to the model, and `more`."""
        world = self.sharded.world
        log = self.sharded.live.bindings.log

        def details() -> Details:
            expect_same_batch(world, self._context.mesh, arguments, is_local)
            return log.details() | more()

        with world.in_step("forward", details, numbered=True) as call:
            call.awaits_update = torch.is_grad_enabled()
            log.clear()
            yield

    def _attempt(self, arguments: Arguments) -> Attempt | ShardirError:
        """Returns the trace for a call, or why there is none. It does not communicate."""
        try:
            batch = taken_apart(dict(arguments), objects := [])
            traces = self._traces_for(batch, objects)
            request = self._request(batch)
        except ShardirError as error:
            return error
        found = self._untraceable.select(traces, batch, Mode(call=request))
        return (
            found
            if isinstance(found, ShardirError)
            else Attempt(request, found, traces, batch, objects)
        )

    def _traces_for(self, batch: Arguments, objects: list[Any]) -> TraceCache:
        """Calls with objects have a cache of their own, since generating has other shapes than training."""
        if objects and self._compiles[tuple(batch)] > MAX_TRACES_WITH_OBJECTS:
            raise ShardirError(
                f"its {type(objects[0]).__name__} would need a new program for nearly every call"
            )
        if bool(objects) not in self._traces:
            self._traces[bool(objects)] = TraceCache(self._source, batch)
            self._traces[bool(objects)].is_compiled = self.sharded.programs.has
        return self._traces[bool(objects)]

    def _request(self, arguments: Arguments) -> CallRequest:
        if not torch.is_grad_enabled():
            return CallRequest(with_grad=False)
        inputs = tuple(
            index for index, leaf in enumerate(trees.flatten(arguments)[0]) if leaf.requires_grad
        )
        return CallRequest(
            True, inputs, self._seeded, self._can_pause, False, self._expects_accumulation()
        )

    def _expects_accumulation(self) -> bool:
        """A loop that has updated after each backward pass has its gradients reduced during the next ones."""
        if self._updates != self.sharded.updater.steps and self._backwards:
            self._backwards, self._accumulates = 0, self._backwards > 1
        self._updates = self.sharded.updater.steps
        self._accumulates |= self._backwards > 1
        return self._may_accumulate and self._accumulates

    def _run(self, attempt: Attempt, arguments: Arguments, rows: LocalBatch | None) -> Any:
        selections, traces, batch = (
            {attempt.request: attempt.selection},
            attempt.traces,
            attempt.batch,
        )
        self._compiles[tuple(batch)] += bool(attempt.objects) and not traces.is_compiled(
            attempt.selection.guard.digest
        )

        def prepare(request: CallRequest) -> tuple[Prepared, Cutter | None]:
            found = selections.pop(request, None) or traces.select(batch, Mode(call=request))
            prepared = self.sharded.prepare(traces, found, batch, Mode(call=request))
            layouts = prepared.binding.inputs[: len(found.leaves)]
            return prepared, rows.cutter(prepared.selection.leaves, layouts) if rows else None

        return Invocation(self, attempt.request, prepare).result(arguments, attempt.objects)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        module, forward = copy.deepcopy((self._module, self._forward), memo)
        return forward if self._for_copy is None else ForwardOfCopy(module, forward, self._for_copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds ordinary tensors, and loads without shardir."""
        return functools.partial, (type(self._module).forward, self._module)


def _details(attempt: Attempt | ShardirError) -> Details:
    if isinstance(attempt, ShardirError):
        return {"running op by op": True}
    return (
        {"running op by op": False}
        | batch_details(attempt.batch, False)
        | trace_details(attempt.selection)
    )
