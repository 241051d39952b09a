"""One call of a distributed model, as a node of autograd's graph.

A program is compiled for the outputs that get gradients, and those are known only when `backward()` comes. So the
forward pass runs with a guess. If that was wrong, or the backward pass has been used up, the call runs once more, with
the random numbers and the Python state that it had.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import as_tensor, live, version_of
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.tracing.calls import CallRequest, TracedCall
from shardir.interop.autocast import AutocastState
from shardir.runtime.executable import Cutter
from shardir.runtime.shards import Shards
from shardir.session.arguments.containers import Containers
from shardir.session.arguments.objects import update
from shardir.session.autograd.expectations import Expectations
from shardir.session.autograd.inner_gradients import guarded
from shardir.session.autograd.outputs import as_output
from shardir.session.autograd.read_state import ReadState
from shardir.session.autograd.two_phase_run import CallRun
from shardir.session.captured import supplying
from shardir.session.model_session import ModelSession, Prepared
from shardir.support.errors import ShardirError


class Invocation:
    def __init__(
        self,
        session: ModelSession,
        expectations: Expectations,
        request: CallRequest,
        prepare: Callable[[CallRequest], tuple[Prepared, Cutter | None]],
    ) -> None:
        self._session = session
        self._expectations = expectations
        self._request = request
        self._prepare = prepare
        self._prepared, self._cut = prepare(request)
        self._call = _call_of(self._prepared)
        self._run: CallRun | None = None
        self._watched: list[tuple[Callable[[], int], int]] = []
        self._autocast = AutocastState.current(session.world.device.type)
        self._stored: Sequence[torch.Tensor] = ()

    def result(self, arguments: Mapping[Any, Any], objects: Sequence[Any]) -> Any:
        """Runs the forward pass, and gives what the model returns. `objects` are those among the arguments."""
        selection = self._prepared.selection
        if any(self._call.differentiable):
            tensors = self._session.live.tensors
            self._inputs = [selection.leaves[index] for index in self._request.inputs]
            self._parameters = {name: tensors[name] for name in self._call.parameters}
            others = [
                leaf
                for leaf in selection.leaves
                if not leaf.requires_grad and not leaf.is_inference()
            ]
            self._read = ReadState(self._session.live.bindings, self._prepared, self._parameters)
            outputs: Any = _Node.apply(self, *self._inputs, *self._parameters.values(), *others)
            outputs = guarded(outputs, self._call.sources)
        else:
            outputs = self.forward()
        self._session.live.note_run(self._prepared.executable.written)
        selection.guard.effects.apply(selection.snapshot, self._stored, selection.symbols)
        result, attributes, changes = self._call.templates.load(
            self._call.result, outputs, objects, selection.symbols
        )
        update(objects, attributes)
        if changes:
            Containers(arguments).apply(changes)
        return result

    def forward(self) -> tuple[torch.Tensor, ...]:
        self._before = (
            self._prepared.executable.before_run() if any(self._call.differentiable) else None
        )
        guess = [self._expectations.loss_gradient] * len(self._call.seeded)
        self._run, self._guessed = (
            self._start(self._prepared, self._cut, guess),
            self._expectations.loss_gradient,
        )
        with self._session.world.unchecked():  # the ranks have just compared their traces
            values = [
                as_output(shards, self._prepared.selection.leaves)
                for shards in self._run.take_outputs()
            ]
        values = [value.detach() for value in values]  # or the paused program would hold this node
        count = len(self._call.differentiable)
        read = [
            version_of(value)
            for value, is_read in zip(values, self._run.are_read, strict=False)
            if is_read
        ]
        self._watched, self._stored = [(version, version()) for version in read], values[count:]
        return tuple(values[:count])

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The gradients of the inputs and then the parameters that the node was given."""
        seeded = tuple(index for index, gradient in enumerate(gradients) if gradient is not None)
        seeds = [gradient for gradient in gradients if gradient is not None]
        if not seeded:
            return []
        with self._session.world.in_step("backward", lambda: {"outputs with a gradient": seeded}):
            self._prepared.selection.guard.require_same_backward(self._prepared.selection.snapshot)
            run, self._run = self._run, None
            if run and self._can_finish(run, seeded, seeds):
                call, results = self._call, run.finish(seeds, self._guessed)
            else:
                del run
                call, results = self._run_again(seeded, seeds)
        self._expectations.note_backward(seeded, seeds)
        of_inputs = dict(zip(call.input_gradients, results.inputs, strict=True))
        inputs = zip(self._request.inputs, self._inputs, strict=True)
        return [
            *(_like(tensor, of_inputs.get(index)) for index, tensor in inputs),
            *(self._gradient(name, results.parameters.get(name)) for name in self._parameters),
        ]

    def _can_finish(
        self, run: CallRun, seeded: tuple[int, ...], seeds: Sequence[torch.Tensor]
    ) -> bool:
        """Rescaling fp16 gradients afterwards would defeat loss scaling."""
        if seeded != self._call.seeded or any(
            version() != before for version, before in self._watched
        ):
            return False
        if self._read.spoils_paused_run():
            return False
        return not run.has_fp16_gradients or bool(seeds[0] == self._guessed)

    def _start(
        self, prepared: Prepared, cut: Cutter | None, seeds: Sequence[torch.Tensor]
    ) -> CallRun:
        with supplying(prepared.executable, prepared.selection.captured):
            return CallRun(
                prepared.executable, prepared.selection.leaves, prepared.binding, seeds, cut
            )

    def _run_again(
        self, seeded: tuple[int, ...], seeds: Sequence[torch.Tensor]
    ) -> tuple[TracedCall, Any]:
        assert self._before is not None
        with self._as_it_was():
            prepared, cut = self._prepare(self._request._replace(seeded=seeded, has_seeds=True))
            self._prepared.selection.guard.require_same_forward(prepared.selection.guard)
            with prepared.executable.repeating(self._before), self._read.as_it_was():
                return _call_of(prepared), self._start(prepared, cut, seeds).finish(seeds)

    @contextmanager
    def _as_it_was(self) -> Generator[None]:
        then = self._prepared.selection.snapshot
        with ExitStack() as stack:
            stack.callback(Snapshot(then.roots, then.walk.scope).walk.restore)
            then.walk.restore()
            stack.enter_context(self._autocast.applied())
            yield

    def _gradient(self, name: str, shards: Shards | None) -> torch.Tensor | None:
        if shards is None:
            return None
        dtype = self._parameters[name].dtype
        if shards.layout.partial:
            layout = self._session.state.update_layout(name)
            return live(Ref.to_all_of(self._session.unreduced.storage(name, shards, layout, dtype)))
        return live(Ref.to_all_of(Storage([shards], dtype)))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, invocation: Invocation, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        outputs = invocation.forward()
        ctx.invocation = invocation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        flags = zip(outputs, _call_of(invocation._prepared).differentiable, strict=True)
        ctx.mark_non_differentiable(
            *(output for output, is_differentiable in flags if not is_differentiable)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:  # pyright: ignore
        if torch.is_grad_enabled():
            raise ShardirError(
                "a compiled backward pass cannot be differentiated again (create_graph=True); take that gradient "
                "inside the model's forward, or call the model's submodules, which run op by op"
            )
        count = len(
            ctx.saved_tensors
        )  # which raises, as on one device, if one was changed in place
        found = ctx.invocation.backward(gradients)
        return None, *found, *[None] * (count - len(found))


def _call_of(prepared: Prepared) -> TracedCall:
    assert prepared.selection.guard.call is not None
    return prepared.selection.guard.call


def _like(tensor: torch.Tensor, gradient: Shards | None) -> torch.Tensor | None:
    """An ordinary input gets an ordinary gradient."""
    if gradient is None:
        return None
    reduced = gradient.reduced()
    return (
        reduced.whole().to(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else as_tensor(reduced)
    )
