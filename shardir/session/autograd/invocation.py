"""One call of a distributed model, as a node of autograd's graph.

A program is compiled for the outputs that get gradients, and those are known only when
`backward()` comes. So the forward pass runs with a guess. If that was wrong, or the backward pass
has been used up, the call runs once more, with the random numbers and the Python state that it had.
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
from shardir.interop.private.autograd import keeps_graph
from shardir.runtime.executable import Executable, Form, has_random_ops
from shardir.runtime.shards import Shards
from shardir.session.arguments.containers import Containers
from shardir.session.arguments.objects import update
from shardir.session.autograd.expectations import Expectations
from shardir.session.autograd.inner_gradients import guarded
from shardir.session.autograd.left_out import LeftOutOutputs
from shardir.session.autograd.outputs import as_output
from shardir.session.autograd.read_state import ReadState
from shardir.session.autograd.two_phase_run import Gradients, TwoPhaseRun
from shardir.session.captured import supplying
from shardir.session.model_session import ModelSession, Prepared
from shardir.session.packing.forms import form_for
from shardir.session.spread_batch import SpreadBatch
from shardir.support.errors import ShardirError


class Invocation:
    """Runs one call's forward pass, and holds all that its backward pass will need."""

    def __init__(
        self,
        session: ModelSession,
        expectations: Expectations,
        request: CallRequest,
        prepare: Callable[[CallRequest], Prepared],
        rows: SpreadBatch | None,
    ) -> None:
        """`prepare` returns the program for a request: for `request` now, and for any rerun."""
        self._session = session
        self._expectations = expectations
        self._request = request
        self._prepare = prepare
        self._prepared = prepare(request)
        self._rows = rows
        self._call = _call_of(self._prepared)
        self._run: TwoPhaseRun | None = None
        self._watched: list[tuple[Callable[[], int], int]] = []
        """The version counter and version of each output whose memory the backward pass reads."""
        self._autocast = AutocastState.current(session.world.device.type)
        self._stored: Sequence[torch.Tensor] = ()
        """The tensors that the model assigns to its attributes."""
        self.with_graph: Callable[..., Sequence[torch.Tensor | None]] | None = None
        """Serves `create_graph=True`, if anything can.

        It takes whether a second run would do the same, the inputs, the parameters and the seeds.
        """

    @property
    def executable(self) -> Executable:
        return self._prepared.executable

    @property
    def keeps_activations(self) -> bool:
        return self._run is not None and any(self._call.differentiable)

    def drop_activations(self) -> None:
        """Frees what the backward pass needs, which will then run the call again."""
        self._run = None

    def result(
        self,
        arguments: Mapping[Any, Any],
        objects: Sequence[Any],
        passed: Mapping[int, torch.Tensor],
    ) -> Any:
        """Runs the forward pass, applies its side effects, and returns what the model returns.

        `objects` are those among the arguments, which get the attributes that the call has set.
        `passed` has the caller's own tensors for the outputs that are arguments, by position.
        """
        selection = self._prepared.selection
        if any(self._call.differentiable):
            outputs = self._forward_as_node()
        else:
            outputs = self.forward()
        outputs = [passed.get(index, output) for index, output in enumerate(outputs)]
        self._session.live.note_run(self._prepared.executable.written)
        selection.guard.effects.apply(selection.snapshot, self._stored, selection.symbols)
        result, attributes, changes = self._call.templates.load(
            self._call.result, outputs, objects, selection.symbols
        )
        update(objects, attributes)
        if changes:
            Containers(arguments).apply(changes)
        return result

    def _forward_as_node(self) -> Sequence[torch.Tensor]:
        """Runs `forward` under autograd, which then calls `backward`."""
        leaves = self._prepared.selection.leaves
        tensors = self._session.live.tensors
        self._inputs = [leaves[index] for index in self._request.inputs]
        self._parameters = {name: tensors[name] for name in self._call.parameters}
        # These get no gradient. The node takes them so that autograd notices a write to one.
        others = [leaf for leaf in leaves if not leaf.requires_grad and not leaf.is_inference()]
        self._read = ReadState(self._session.live.bindings, self._prepared, self._parameters)
        outputs: Any = _Node.apply(self, *self._inputs, *self._parameters.values(), *others)
        return guarded(outputs, self._call.sources)

    def forward(self) -> tuple[torch.Tensor, ...]:
        """Runs the program at least as far as the model's outputs, and returns them."""
        has_backward = any(self._call.differentiable)
        self._guessed = self._expectations.loss_gradient
        seeds = [self._guessed] * len(self._call.seeded)
        form = self._form(self._prepared)
        deferred = form.executable.signature.deferred
        may_run_again = has_backward or deferred
        self._before = self._prepared.executable.before_run() if may_run_again else None
        self._run = self._start(self._prepared, form, seeds)

        leaves = self._prepared.selection.leaves
        with self._session.world.unchecked():  # the ranks have just compared their traces
            values = [as_output(shards, leaves) for shards in self._run.take_outputs()]
        if deferred:
            assert self._before is not None
            left_out = LeftOutOutputs(self._prepared, self._rows, seeds, self._before)
            for position in deferred:
                values[position] = left_out.tensor(position)
        values = [value.detach() for value in values]  # or the paused program would hold this node
        flagged = zip(values, self._run.are_read, strict=False)
        versions = [version_of(value) for value, is_read in flagged if is_read]
        self._watched = [(version, version()) for version in versions]
        count = len(self._call.differentiable)
        self._stored = values[count:]
        return tuple(values[:count])

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Returns the gradients of the node's inputs, and then of its parameters. Collective."""
        seeded = tuple(index for index, gradient in enumerate(gradients) if gradient is not None)
        seeds = [gradient for gradient in gradients if gradient is not None]
        if not seeded:
            return []
        with self._session.world.in_step("backward", lambda: {"outputs with a gradient": seeded}):
            self._prepared.selection.guard.require_same_backward(self._prepared.selection.snapshot)
            run = self._run
            self._run = None
            if run and self._can_finish(run, seeded, seeds):
                call = self._call
                results = run.finish(seeds, self._guessed)
            else:
                del run  # frees its activations before the next run makes its own
                call, results = self._run_again(seeded, seeds)
        self._expectations.note_backward(seeded, seeds)
        of_inputs = dict(zip(call.input_gradients, results.inputs, strict=True))
        inputs = zip(self._request.inputs, self._inputs, strict=True)
        return [
            *(_like(tensor, of_inputs.get(index)) for index, tensor in inputs),
            *(self._gradient(name, results.parameters.get(name)) for name in self._parameters),
        ]

    def backward_with_graph(
        self, gradients: Sequence[torch.Tensor | None]
    ) -> Sequence[torch.Tensor | None]:
        """Does `backward` so that its results can be differentiated in turn. Collective."""
        if self.with_graph is None:
            raise ShardirError(
                "a compiled backward pass cannot be differentiated again (create_graph=True); "
                "take that gradient inside the model's forward, or call the model's submodules, "
                "which run op by op"
            )
        if all(gradient is None for gradient in gradients):
            return []
        executable = self.executable
        changes = executable.written or self._prepared.selection.guard.effects
        is_repeatable = not changes and not has_random_ops(executable.module)
        with self._as_it_was(), self._read.as_it_was():
            parameters = list(self._parameters.values())
            return self.with_graph(is_repeatable, self._inputs, parameters, gradients)

    def _can_finish(
        self, run: TwoPhaseRun, seeded: tuple[int, ...], seeds: Sequence[torch.Tensor]
    ) -> bool:
        """Returns whether the run that was started gives the gradients that the loop asks for."""
        if seeded != self._call.seeded:
            return False
        if any(version() != before for version, before in self._watched):
            return False
        if self._read.spoils_paused_run():
            return False
        # Rescaling fp16 gradients afterwards would defeat loss scaling.
        return not run.has_fp16_gradients or bool(seeds[0] == self._guessed)

    def _form(self, prepared: Prepared) -> Form:
        selection, executable, binding = prepared
        return form_for(executable, selection.leaves, binding, self._rows)

    def _start(self, prepared: Prepared, form: Form, seeds: Sequence[torch.Tensor]) -> TwoPhaseRun:
        with supplying(prepared.executable, prepared.selection.captured):
            return TwoPhaseRun(form, seeds)

    def _run_again(
        self, seeded: tuple[int, ...], seeds: Sequence[torch.Tensor]
    ) -> tuple[TracedCall, Gradients]:
        """Repeats the call as it was, with a program for the outputs that did get gradients."""
        assert self._before is not None
        with self._as_it_was():
            prepared = self._prepare(self._request._replace(seeded=seeded, has_seeds=True))
            self._prepared.selection.guard.require_same_forward(prepared.selection.guard)
            with prepared.executable.repeating(self._before), self._read.as_it_was():
                run = self._start(prepared, self._form(prepared), seeds)
                return _call_of(prepared), run.finish(seeds)

    @contextmanager
    def _as_it_was(self) -> Generator[None]:
        """Puts back the call's Python state and autocast for the block."""
        then = self._prepared.selection.snapshot
        with ExitStack() as stack:
            stack.callback(Snapshot(then.roots, then.walk.scope).walk.restore)
            then.walk.restore()
            stack.enter_context(self._autocast.applied())
            yield

    def _gradient(self, name: str, shards: Shards | None) -> torch.Tensor | None:
        """Returns a parameter's live gradient. A partial one is reduced when it is first read."""
        if shards is None:
            return None
        dtype = self._parameters[name].dtype
        if shards.layout.partial:
            layout = self._session.state.update_layout(name)
            return live(Ref.to_all_of(self._session.unreduced.storage(name, shards, layout, dtype)))
        return live(Ref.to_all_of(Storage([shards], dtype)))


class _Node(torch.autograd.Function):
    """Passes autograd's two calls on to an `Invocation`."""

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
    def backward(  # pyright: ignore
        ctx: Any, *gradients: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        count = len(ctx.saved_tensors)  # raises, as on one device, if one was changed in place
        if torch.is_grad_enabled():
            found = ctx.invocation.backward_with_graph(gradients)
        else:
            found = ctx.invocation.backward(gradients)
        if count and not keeps_graph():  # the loop's loss would keep the call's inputs alive
            ctx.invocation = None
        return None, *found, *[None] * (count - len(found))


def _call_of(prepared: Prepared) -> TracedCall:
    assert prepared.selection.guard.call is not None
    return prepared.selection.guard.call


def _like(tensor: torch.Tensor, gradient: Shards | None) -> torch.Tensor | None:
    """Returns an input's gradient: an ordinary tensor for an ordinary input, else a live one."""
    if gradient is None:
        return None
    reduced = gradient.reduced()
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return reduced.whole().to(tensor)
    return as_tensor(reduced)
