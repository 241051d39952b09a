"""A step that is traced, but is no program yet. Its digest tells whether that program exists."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.sizes import Guard, Number, Symbol, symbols_in
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.scope import Scope
from shardir.frontend.options import PRECISIONS
from shardir.frontend.outside_tensors import OutsideTensors
from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.devices import HOST
from shardir.frontend.tracing.digest import Digest, digest_of
from shardir.frontend.tracing.model_tensors import tensors_in, tensors_in_part
from shardir.frontend.tracing.sources import error_on_line
from shardir.frontend.tracing.tape import Value, needed, symbols_behind
from shardir.frontend.tracing.trace import ONE_RANK, Job, Loss, Part, Trace
from shardir.frontend.tracing.tracer import trace
from shardir.frontend.tracing.variables import Variables
from shardir.frontend.training.optimizers import Group, groups_of, held_by, parameters_of
from shardir.interop import trees
from shardir.options.definitions import Options
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError


@dataclass(eq=False)
class TracedStep:
    """A trace with its job, its options and its optimizer's groups: all that a program needs."""

    job: Job
    trace: Trace
    options: Options
    groups: Sequence[Group]
    captured: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors from outside the model that each step reads anew, by their states' names."""
    guards: list[Guard] = field(default_factory=list)
    """All that the trace has assumed of its symbols."""

    @cached_property
    def symbols(self) -> list[Symbol | Number]:
        """The symbols that its program takes. A number that Python only branches on is not one."""
        if not self.job.variables:
            return []
        result_trees = (self.trace.output_tree, self.trace.metrics_tree)
        returned = [trees.values_in(tree) for tree in result_trees if tree]
        of_batch = self.job.variables.of_batch.symbols
        return symbols_in([of_batch, symbols_behind(self.kept), returned])

    @property
    def program_guards(self) -> list[Guard]:
        """The guards on the batch, which the program's text holds."""
        of_batch = set(self.job.variables.of_batch.symbols)
        return [guard for guard in self.guards if of_batch.issuperset(symbols_in(guard))]

    @cached_property
    def digest(self) -> Digest:
        """A digest that is equal for traces that can share a program.

        Ranks may fill a dict in different orders. So its meaning takes the keys of the batch and of
        the results sorted, and only its order has them as they came.
        """
        trace = self.trace
        request = self.job.call
        given = self.job.variables.tree(self.job.batch)
        result_trees = tuple(filter(None, (trace.output_tree, trace.metrics_tree)))
        returned = {"kind": "tuple", "items": result_trees}
        # The inputs that need gradients go by position, so such a batch must keep its order.
        batch_tree = given if request and request.inputs else trees.with_sorted_keys(given)
        result_tree = trees.with_sorted_keys(returned)

        about = self._about(batch_tree, result_tree)
        inputs = [*trees.reordered(trace.batch, given, batch_tree), *trace.states.values()]
        if trace.loss_scale:
            inputs.append(trace.loss_scale)
        results = trace.results
        if trace.call and request:
            seeded = trace.call.seeded
            form = seeded and (request.can_pause, request.unreduced)
            about = (about, len(trace.outputs), seeded, list(trace.call.input_gradients), form)
            inputs += trace.call.seeds
        else:
            leaves = [*trace.outputs, *trace.metrics]
            results[: len(leaves)] = trees.reordered(leaves, returned, result_tree)
        results += trace.assertions
        draws = self.kept[len(results) :]
        digest = digest_of(inputs, results, (about, self._ranges()), draws)
        return digest._replace(order=repr((digest.order, returned, trace.call and given)))

    def _about(self, batch_tree: trees.Tree, result_tree: trees.Tree) -> tuple[Any, ...]:
        """Returns what the program depends on, beside the tape and the symbols."""
        return (
            [(state.name, state.role, state.aliases) for state in self.job.states],
            [(group.op.name, group.parameters, group.slots, group.flags) for group in self.groups],
            (batch_tree, result_tree, len(self.trace.stored)),
            list(self.trace.gradients),
            list(self.trace.writes),
            self.job.eval_mode,
        )

    def _ranges(self) -> object:
        """Returns the values of the symbols that the program holds for: bounds, and guards."""
        # A symbol's first two parts are its name and its example, which does not count.
        bounds = sorted((symbol.name, symbol.parts[2:]) for symbol in self.symbols)
        return bounds, sorted(map(str, self.program_guards))

    @property
    def forward_digest(self) -> str:
        """A digest that is equal for traces with the same outputs, whatever their gradients."""
        inputs = [*self.trace.batch, *self.trace.states.values()]
        return digest_of(inputs, self.trace.outputs, None).meaning

    @property
    def pauses(self) -> bool:
        """Whether its program yields between the forward and the backward pass."""
        has_backward = self.trace.call and self.trace.call.seeded
        return bool(has_backward and self.job.call and self.job.call.can_pause)

    @property
    def kept(self) -> list[Value]:
        """All the values that its program must compute."""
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
    mesh: Mesh = ONE_RANK,
    part: Part | None = None,
) -> TracedStep:
    """Traces one step of a model, and raises if no program could stand for it.

    The program holds the update of one `optimizer`. For a list of them, it returns the gradients.

    With `follows_outside`, tensors from outside the model become state, and those that the forward
    pass leaves in attributes become results. Otherwise the program stands alone, with the values
    that outside tensors have now. `Job` explains the other arguments.
    """
    groups: Sequence[Group] = []
    if optimizer is None:
        optimizers = []
    elif isinstance(optimizer, Sequence):
        optimizers = optimizer
    else:
        optimizers = [optimizer]
        groups = groups_of(optimizer, model)
    trained = held_by(optimizers, model) if optimizers else None
    job = Job(
        model=model,
        states=tensors_in_part(model, part.root) if part else tensors_in(model),
        batch=batch,
        loss=loss,
        trained=trained,
        precision=PRECISIONS.get(options.precision or ""),
        eval_mode=eval_mode,
        on_scope=on_scope,
        variables=variables or Variables(),
        call=call,
        device=device,
        mesh=mesh,
        part=part,
    )
    traced = TracedStep(job, trace(job), options, groups)
    _check_gap(traced.trace.surroundings.gap, is_step=follows_outside and not call)
    if options.rng == "exact" and traced.trace.inexact:
        raise traced.trace.inexact
    if not follows_outside:
        traced.trace.stored = []
    outside = OutsideTensors(traced.trace, traced.kept)
    outside.refuse_views_of(job.states)
    outside.refuse_trained(parameters_of(optimizers))
    if call and call.with_grad:
        _refuse_stored_gradients(traced.trace)
        outside.refuse_gradients()
    traced.captured = outside.settle(as_state=follows_outside)
    return traced


def _check_gap(gap: Gap | None, is_step: bool) -> None:
    """Raises for a gap that this kind of program cannot follow.

    An exported program runs no Python. A call in the user's own loop that draws random numbers is
    better run op by op than compiled for each draw.
    """
    if gap and gap.advice and (gap.is_hidden or not is_step):
        raise error_on_line(
            f"the forward pass {gap.deed}, which a program cannot do; {gap.advice}", *gap.position
        )


def _refuse_stored_gradients(trace: Trace) -> None:
    """Raises if a call leaves a tensor behind that has a gradient, or that depends on a seed.

    Autograd knows a compiled call only by its arguments, the model's parameters and its outputs.
    """
    assert trace.call is not None
    effects = trace.surroundings.effects
    calls = needed([*trace.stored, *trace.writes.values()])
    operands = {operand for call in calls for operand in call.operands}
    depends_on_seed = not operands.isdisjoint(trace.call.seeds)
    if depends_on_seed or any(tensor.requires_grad for tensor in effects.computed):
        places = ", ".join(effects.places[:3]) or "a buffer"
        raise ShardirError(
            f"the model leaves a tensor in {places} that takes part in the backward pass"
        )
