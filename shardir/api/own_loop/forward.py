"""What takes the place of a distributed model's `forward`."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardir.api.model import Mode
from shardir.api.own_loop.invocation import Invocation
from shardir.api.own_loop.objects import taken_apart
from shardir.api.own_loop.op_by_op import OpByOp
from shardir.api.own_loop.source import Arguments, SourceCall
from shardir.api.sharded_model import Prepared, ShardedModel, trace_details
from shardir.api.trace_cache import Selection, TraceCache
from shardir.dialects.dist.axes import AxisRole
from shardir.errors import ShardirError
from shardir.frontend.tracing.calls import CallRequest
from shardir.integrations import pad_token_of
from shardir.interop import trees
from shardir.interop.private.autograd import is_in_torch_func
from shardir.interop.private.tracing import is_recording
from shardir.options import Options
from shardir.runtime.call_details import batch_details
from shardir.runtime.executable import Cutter
from shardir.runtime.local_batch import LocalBatch
from shardir.runtime.padding import Padding
from shardir.runtime.same_batch import expect_same_batch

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
        model: torch.nn.Module,
        sharded: ShardedModel,
        options: Options,
        local: bool = False,
        for_copy: Callable[[torch.nn.Module], object] | None = None,
    ) -> None:
        """`for_copy` distributes a copy of the module in the same way."""
        self._forward: Callable[..., Any] = module.forward
        functools.update_wrapper(self, self._forward, updated=())  # trainers read the signature
        self.sharded, self.loss_gradient = sharded, torch.ones(())
        self._module, self._for_copy = module, for_copy
        self._source = SourceCall(model, self._forward, options, sharded.world.device)
        self._local, self._mesh = local and not sharded.world.simulated, sharded.live.bindings.state.mesh
        self._op_by_op = OpByOp(self._forward, sharded, self._local)
        self._traces: dict[bool, TraceCache] = {}
        self._compiles: Counter[tuple[int | str, ...]] = Counter()
        self._can_pause = self._mesh.size_for(AxisRole.PIPELINE) == 1 and options.microbatches in (None, 1)
        self._seeded: tuple[int, ...] | None = None
        self._may_accumulate = self._mesh.size_for(AxisRole.DATA) > 1 and (options.zero or 0) < 2
        self._backwards, self._updates, self._accumulates = 0, 0, True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the call is compiled already
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if is_recording():  # by this model's own trace, or by that of a model which calls it
            return self._forward(*args, **kwargs)
        if is_in_torch_func():
            raise ShardirError("a distributed model cannot run inside a torch.func transform; use torch.autograd.grad")
        arguments: Arguments = {**dict(enumerate(args)), **kwargs}

        def same_batch() -> dict[str, object]:
            expect_same_batch(self.sharded.world, self._mesh, arguments, self._local)
            return {}

        if self.sharded.live.has_stand_ins():  # which are not the model's to keep, and may have a graph of their own
            with self.sharded.world.in_step("forward with other parameters", same_batch):
                return self._op_by_op.call(self._rows(arguments).whole() if self._local else arguments)
        self.sharded.sync()
        attempt = functools.cache(functools.partial(self._attempt, arguments))

        def details() -> dict[str, object]:
            same_batch()
            return self.sharded.live.bindings.log.details() | ({} if self._local else _details(attempt()))

        with self.sharded.world.in_step("forward", details, numbered=True) as call:
            call.awaits_update = torch.is_grad_enabled()
            self.sharded.live.bindings.log.clear()
            if not self._local:
                found = attempt()
                if isinstance(found, Attempt):
                    return self._run(found, arguments, None)
                return self._op_by_op.run(arguments, found)
            rows = self._rows(arguments)
            attempt = functools.cache(functools.partial(self._attempt, rows.template))
            with self.sharded.world.in_step("its trace", lambda: _details(attempt())):
                found = attempt()
                if isinstance(found, Attempt):
                    return self._run(found, arguments, rows)
                return self._op_by_op.run(rows.whole(), found)

    def note_backward(self, seeded: tuple[int, ...]) -> None:
        self._seeded = seeded
        self._backwards += 1

    def _attempt(self, arguments: Arguments) -> Attempt | ShardirError:
        """The trace for a call, or why there is none. It does not communicate."""
        if reason := self._op_by_op.known_reason(arguments):
            return reason
        try:
            batch = taken_apart(dict(arguments), objects := [])
            if objects and self._compiles[tuple(arguments)] > MAX_TRACES_WITH_OBJECTS:
                raise ShardirError(f"its {type(objects[0]).__name__} would need a new program for nearly every call")
            if bool(objects) not in self._traces:  # generating has other shapes than training
                self._traces[bool(objects)] = TraceCache(self._source, batch)
                self._traces[bool(objects)].is_compiled = self.sharded.programs.has
            request, traces = self._request(batch), self._traces[bool(objects)]
            return Attempt(request, traces.select(batch, Mode(call=request)), traces, batch, objects)
        except ShardirError as error:
            return error

    def _request(self, arguments: Arguments) -> CallRequest:
        if not torch.is_grad_enabled():
            return CallRequest(with_grad=False)
        inputs = tuple(index for index, leaf in enumerate(trees.flatten(arguments)[0]) if leaf.requires_grad)
        return CallRequest(True, inputs, self._seeded, self._can_pause, False, self._expects_accumulation())

    def _expects_accumulation(self) -> bool:
        """A loop that has updated after each backward pass has its gradients reduced during the next ones."""
        if self._updates != self.sharded.updater.steps and self._backwards:
            self._backwards, self._accumulates = 0, self._backwards > 1
        self._updates = self.sharded.updater.steps
        self._accumulates |= self._backwards > 1
        return self._may_accumulate and self._accumulates

    def _run(self, attempt: Attempt, arguments: Arguments, rows: LocalBatch | None) -> Any:
        selections, traces, batch = {attempt.request: attempt.selection}, attempt.traces, attempt.batch
        self._compiles[tuple(batch)] += bool(attempt.objects) and not traces.is_compiled(attempt.selection.guard.digest)

        def prepare(request: CallRequest) -> tuple[Prepared, Cutter | None]:
            found = selections.pop(request, None) or traces.select(batch, Mode(call=request))
            prepared = self.sharded.prepare(traces, found, batch, Mode(call=request))
            layouts = prepared.binding.inputs[: len(found.leaves)]
            return prepared, rows.cutter(prepared.selection.leaves, layouts) if rows else None

        return Invocation(self, attempt.request, prepare).result(arguments, attempt.objects)

    def _rows(self, arguments: Arguments) -> LocalBatch:
        if torch.is_grad_enabled() and any(leaf.requires_grad for leaf in trees.flatten(arguments)[0]):
            raise ShardirError("with local=True, an input cannot require a gradient; pass the global batch")
        return LocalBatch(arguments, self.sharded.world, self._mesh, None, Padding(token=pad_token_of(self._module)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        module, forward = copy.deepcopy((self._module, self._forward), memo)
        return forward if self._for_copy is None else ForwardOfCopy(module, forward, self._for_copy)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds ordinary tensors, and loads without shardir."""
        return functools.partial, (type(self._module).forward, self._module)


class ForwardOfCopy:
    """A copy of a distributed model, such as a reference model, is distributed too when it is first called or saved."""

    def __init__(
        self, model: torch.nn.Module, forward: Callable[..., Any], distribute: Callable[[torch.nn.Module], object]
    ) -> None:
        functools.update_wrapper(self, forward, updated=())
        self._model, self._forward, self._distribute = model, forward, distribute
        self._distributed: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return self._forward(*args, **kwargs)
        return self.distributed()(*args, **kwargs)

    def distributed(self) -> Callable[..., Any]:
        if self._distributed is None:
            outermost, self._model.forward = self._model.forward, self._forward
            self._distribute(self._model)
            self._distributed = self._model.forward
            if outermost is not self:  # another library has wrapped this one
                self._model.forward = outermost
        return self._distributed

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return ForwardOfCopy(copy.deepcopy(self._model, memo), copy.deepcopy(self._forward, memo), self._distribute)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._model).forward, self._model)


def _details(attempt: Attempt | ShardirError) -> dict[str, object]:
    if isinstance(attempt, ShardirError):
        return {"running op by op": True}
    return {"running op by op": False} | batch_details(attempt.batch, False) | trace_details(attempt.selection)
