"""A traced step before it becomes a program. Its digest tells whether that program exists already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardir.dialects.sizes import Guard, Number, Symbol, symbols_in
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.scope import Scope
from shardir.frontend.options import PRECISIONS
from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.devices import HOST
from shardir.frontend.tracing.digest import Digest, digest_of
from shardir.frontend.tracing.model_tensors import memory_of, tensors_in
from shardir.frontend.tracing.sources import error_on_line
from shardir.frontend.tracing.tape import RecordedCall, Value, needed, symbols_behind
from shardir.frontend.tracing.trace import Job, Loss, Trace, trace
from shardir.frontend.tracing.variables import Variables
from shardir.frontend.training.optimizers import Group, groups_of, held_by, parameters_of
from shardir.interop import trees
from shardir.interop.private.tracing import ordinary
from shardir.options.definitions import Options
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError


@dataclass(eq=False)
class TracedStep:
    job: Job
    trace: Trace
    options: Options
    groups: Sequence[Group]
    captured: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors from outside the model that each step reads anew, by the names of their states."""

    guards: list[Guard] = field(default_factory=list)
    """All that the trace has assumed of its symbols."""

    @cached_property
    def symbols(self) -> list[Symbol | Number]:
        """Those that its program takes. A number that Python only branches on is not among them."""
        if not self.job.variables:
            return []
        trace = self.trace
        returned = [
            trees.values_in(tree) for tree in (trace.output_tree, trace.metrics_tree) if tree
        ]
        return symbols_in(
            [self.job.variables.of_batch.symbols, symbols_behind(self.kept), returned]
        )

    @property
    def program_guards(self) -> list[Guard]:
        """The guards on the batch, which the program's text holds."""
        of_batch = set(self.job.variables.of_batch.symbols)
        return [guard for guard in self.guards if of_batch.issuperset(symbols_in(guard))]

    @cached_property
    def digest(self) -> Digest:
        """Equal for traces that can share a program."""
        trace = self.trace
        states = [(state.name, state.role, state.aliases) for state in self.job.states]
        groups = [
            (group.op.name, group.parameters, group.slots, group.flags) for group in self.groups
        ]
        given = self.job.variables.tree(self.job.batch)
        returned = {
            "kind": "tuple",
            "items": tuple(filter(None, (trace.output_tree, trace.metrics_tree))),
        }
        tree = (
            given if self.job.call and self.job.call.inputs else trees.with_sorted_keys(given)
        )  # those go by position
        structure = tree, trees.with_sorted_keys(returned), len(trace.stored)
        about = (
            states,
            groups,
            structure,
            list(trace.gradients),
            list(trace.writes),
            self.job.eval_mode,
        )
        ranges = (
            sorted((symbol.name, symbol.parts[2:]) for symbol in self.symbols),
            sorted(map(str, self.program_guards)),
        )
        inputs = [
            *trees.reordered(trace.batch, given, tree),
            *trace.states.values(),
            *filter(None, [trace.loss_scale]),
        ]
        results = trace.results
        if trace.call and (request := self.job.call):
            form = trace.call.seeded and (request.can_pause, request.unreduced)
            about = (
                about,
                len(trace.outputs),
                trace.call.seeded,
                list(trace.call.input_gradients),
                form,
            )
            inputs += trace.call.seeds
        else:
            leaves = [*trace.outputs, *trace.metrics]
            results[: len(leaves)] = trees.reordered(
                leaves, returned, trees.with_sorted_keys(returned)
            )
        digest = digest_of(inputs, results, (about, ranges), self.kept[len(results) :])
        return digest._replace(order=repr((digest.order, returned, trace.call and given)))

    @property
    def forward_digest(self) -> str:
        """Equal for traces that compute the same outputs, whatever gradients they have."""
        return digest_of(
            [*self.trace.batch, *self.trace.states.values()], self.trace.outputs, None
        ).meaning

    @property
    def pauses(self) -> bool:
        """Whether its program yields between the forward and the backward pass."""
        return bool(
            self.trace.call and self.trace.call.seeded and self.job.call and self.job.call.can_pause
        )

    @property
    def kept(self) -> list[Value]:
        return self.trace.kept(exact=self.options.rng == "exact")


@no_collection()
def trace_step(
    model: torch.nn.Module,
    batch: Any,
    options: Options,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    loss: Loss | None = None,
    *,
    eval_mode: bool = False,
    follows_outside: bool = False,
    on_scope: Callable[[Scope], None] | None = None,
    variables: Variables | None = None,
    call: CallRequest | None = None,
    device: torch.device = HOST,
) -> TracedStep:
    """With `follows_outside`, tensors from outside the model become state, and those that the forward pass leaves
    in attributes become results. Otherwise the program stands alone, with the values that outside tensors have now.

    The program holds the update of one `optimizer`. For a list of them, it returns the gradients.
    """
    optimizers = (
        optimizer if isinstance(optimizer, Sequence) else [] if optimizer is None else [optimizer]
    )
    groups = (
        [] if optimizer is None or isinstance(optimizer, Sequence) else groups_of(optimizer, model)
    )
    trained = held_by(optimizers, model) if optimizers else None
    precision = PRECISIONS.get(options.precision or "")
    variables = variables or Variables()
    job = Job(
        model,
        tensors_in(model),
        batch,
        loss,
        trained,
        precision,
        eval_mode,
        on_scope,
        variables,
        call,
        device,
    )
    traced = TracedStep(job, trace(job), options, groups)
    _check_gap(traced.trace.surroundings.gap, is_step=follows_outside and not call)
    if not follows_outside:
        traced.trace.stored = []
    calls = needed(traced.kept)
    used = {*traced.kept, *(operand for call in calls for operand in call.operands)}
    outside = [(tensor, value) for tensor, value in traced.trace.outside if value in used]
    walk = traced.trace.surroundings.snapshot.walk
    outside.sort(
        key=lambda pair: str(walk.path_of(walk.index[id(pair[0])]))
    )  # ranks may read them in other orders
    _refuse_aliases(traced, [tensor for tensor, _ in outside])
    _refuse_training_outside(traced, [tensor for tensor, _ in outside], optimizers)
    if call and call.with_grad:
        _require_all_gradients(traced, [tensor for tensor, _ in outside])
    for tensor, value in outside:
        if follows_outside and not value.was_read:
            name = f"captured.{len(traced.captured)}"
            traced.captured[name], traced.trace.states[name] = tensor, value
            value.data, value.varies = None, True
        else:
            value.data = ordinary(tensor)
    _spread_varies(calls if traced.captured else ())
    return traced


def _check_gap(gap: Gap | None, is_step: bool) -> None:
    """An exported program runs no Python, and a call that draws is better run op by op than compiled for each draw."""
    if gap and gap.advice and (gap.is_hidden or not is_step):
        raise error_on_line(
            f"the forward pass {gap.deed}, which a program cannot do; {gap.advice}", *gap.position
        )


def _require_all_gradients(traced: TracedStep, outside: Sequence[torch.Tensor]) -> None:
    """Autograd knows a compiled call only by its arguments, the model's parameters and its outputs."""
    around, call = traced.trace.surroundings, traced.trace.call
    assert call is not None
    if any(tensor.requires_grad for tensor in around.effects.computed) or not set(
        call.seeds
    ).isdisjoint(
        operand
        for each in needed([*traced.trace.stored, *traced.trace.writes.values()])
        for operand in each.operands
    ):
        places = ", ".join(around.effects.places[:3]) or "a buffer"
        raise ShardirError(
            f"the model leaves a tensor in {places} that takes part in the backward pass"
        )
    if wanting := [tensor for tensor in outside if tensor.requires_grad]:
        path = around.snapshot.walk.path_of(around.snapshot.walk.index[id(wanting[0])])
        raise ShardirError(
            f"{path} requires a gradient, but is neither an argument nor a parameter of the model"
        )


def _refuse_training_outside(
    traced: TracedStep, outside: Sequence[torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """A parameter that has left the model may stay in the optimizer, but a step cannot go on training it."""
    held = set(map(id, parameters_of(optimizers)))
    walk = traced.trace.surroundings.snapshot.walk
    for tensor in outside:
        if tensor.requires_grad and id(tensor) in held:
            raise ShardirError(
                f"the optimizer holds {walk.path_of(walk.index[id(tensor)])} and the step uses it, but it is no "
                "parameter of the model; register it in the model, or freeze it"
            )


def _spread_varies(calls: Sequence[RecordedCall]) -> None:
    for call in calls:
        if any(operand.varies for operand in call.operands):
            for value in filter(None, call.results):
                value.varies = True


def _refuse_aliases(traced: TracedStep, outside: Sequence[torch.Tensor]) -> None:
    """Once the model is sharded, an ordinary tensor that shared a weight's memory would keep the old values."""
    owners = {
        memory_of(state.tensor): state.name
        for state in traced.job.states
        if outside and state.tensor.numel()
    }
    walk = traced.trace.surroundings.snapshot.walk
    for tensor in outside:
        if (name := owners.get(memory_of(tensor))) and (
            type(tensor) is torch.Tensor or tensor.requires_grad
        ):
            raise ShardirError(
                f"{walk.path_of(walk.index[id(tensor)])} is a view of {name!r} that was made before the step, so it "
                "would not follow the updates; take the view inside the forward pass"
            )
