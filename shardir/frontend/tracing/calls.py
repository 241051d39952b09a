"""Describes one call of a model in the user's own loop, before and after it is traced.

Such a call has no loss of its own. Its backward pass starts from seeds, which are the gradients
that autograd later gives to some of its outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch

from shardir.frontend.guards.template import UNPICKLABLE, Templates
from shardir.frontend.tracing.recorder import Recorder, storage_of
from shardir.frontend.tracing.tape import Value
from shardir.interop import trees
from shardir.support.errors import ShardirError


class CallRequest(NamedTuple):
    """What a trace of a call is asked for.

    An output is known by its position among the tensors of the model's result.
    """

    with_grad: bool
    """Whether autograd is on. Without it, nothing about gradients counts."""
    inputs: tuple[int, ...] = ()
    """The positions of the batch's tensors that require a gradient."""
    seeded: tuple[int, ...] | None = None
    """The outputs that will get gradients. If None, or impossible, the trace guesses."""
    can_pause: bool = True
    """Whether a program can wait for those gradients midway. A loop over microbatches cannot."""
    has_seeds: bool = False
    """Whether those gradients are known before the program starts.

    If not, a program that cannot pause has a backward pass only for a scalar loss, since gradients
    from a seed of 1 can be rescaled afterwards.
    """
    unreduced: bool = False
    """Whether to leave the parameters' gradients as partial sums."""
    returns_to_python: bool = False
    """Whether the model's own Python gets the outputs, and so may rely on their shared memory."""
    is_caught: bool = False
    """Whether that Python may catch an exception and go on, so that no check is an assertion."""


class CallResult(NamedTuple):
    """What the model returned from a call, and what it did to its arguments."""

    value: Any
    objects: Sequence[Any]
    """The objects among the arguments that the call may have changed, such as a KV cache."""
    changes: Any
    """What the call has done to the lists and dicts among the arguments."""


@dataclass
class TracedCall:
    """What each run needs to rebuild a call's result and to connect it to autograd.

    All but `seeds` and `input_gradients` is used after the trace has become a program.
    """

    templates: Templates
    result: bytes
    """A template of the `CallResult`, with each of its objects as a dict of attributes."""
    differentiable: tuple[bool, ...]
    """Whether each output requires a gradient."""
    sources: dict[int, list[int]]
    """The outputs that each output was directly computed from. It is listed after them."""
    seeded: tuple[int, ...] = ()
    """The outputs that the backward pass starts from."""
    parameters: tuple[str, ...] = ()
    """The names of the parameters that the outputs may have a gradient for."""
    seeds: list[Value] = field(default_factory=list)
    input_gradients: dict[int, Value] = field(default_factory=dict)
    rounded: tuple[int, ...] = ()
    """The positions of the batch's tensors that `precision=` has rounded."""
    passed: dict[int, int] = field(default_factory=dict)
    """With `returns_to_python`, the position in the batch of each output that is one of its tensors."""
    turn: int = 0
    """The tape's time at which the forward pass ended."""


def traced_call(
    result: CallResult,
    request: CallRequest,
    recorder: Recorder,
    earlier: Sequence[int],
    inputs: Sequence[torch.Tensor],
) -> TracedCall:
    """Keeps a call's result as a template, and chooses the outputs that get seeds.

    `earlier` has the `id` of each object that was there before the call, and `inputs` are the
    batch's tensors.
    """
    templates = Templates()
    data = _dump(templates, result, recorder, earlier)
    outputs = templates.computed
    passed = _passed_through(outputs, inputs, recorder) if request.returns_to_python else {}
    # Tensors inside a KV cache or the like are outputs too, but are not guessed to get seeds.
    plain = set(map(id, trees.tensors_in(result.value)))
    returned = {
        index: output
        for index, output in enumerate(outputs)
        if output.requires_grad and id(output) in plain and index not in passed
    }
    differentiable = tuple(output.requires_grad for output in outputs)
    call = TracedCall(templates, data, differentiable, _sources(returned), passed=passed)
    seeded = request.seeded
    if seeded is None or not all(i < len(outputs) and differentiable[i] for i in seeded):
        fields = trees.fields_of(result.value) or {}
        seeded = _guess(returned, fields.get("loss"))
    is_loss = len(seeded) == 1 and outputs[seeded[0]].ndim == 0
    if request.can_pause or request.has_seeds or is_loss:
        call.seeded = seeded
    return call


def _dump(
    templates: Templates, result: CallResult, recorder: Recorder, earlier: Sequence[int]
) -> bytes:
    item = (result.value, [vars(each) for each in result.objects], result.changes)
    positions = {id(each): index for index, each in enumerate(result.objects)}

    def original_of(tensor: torch.Tensor) -> torch.Tensor | None:
        return None if recorder.owns(tensor) else tensor

    try:
        return templates.dump(item, dict.fromkeys(earlier) | positions, original_of)
    except UNPICKLABLE as error:
        raise ShardirError(
            f"the model returns an object that a compiled program cannot make ({error})"
        ) from None


def _passed_through(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], recorder: Recorder
) -> dict[int, int]:
    """Returns `TracedCall.passed`. Raises if another output has no memory of its own."""
    positions = {id(tensor): position for position, tensor in enumerate(inputs)}
    passed = {index: positions[id(x)] for index, x in enumerate(outputs) if id(x) in positions}
    others = [output for output in outputs if id(output) not in positions]
    taken = {id(storage_of(tensor)) for tensor in (*inputs, *recorder.proxies.values())}
    if len({id(storage_of(output)) for output in others} - taken) < len(others):
        raise ShardirError(
            "a submodule returns a view of an argument, of its state or of another output, and a "
            "program would return a copy; clone it"
        )
    return passed


def _guess(outputs: Mapping[int, torch.Tensor], loss: object) -> tuple[int, ...]:
    """Returns the scalar that is called the loss, or else the first scalar, or else all outputs."""
    scalars = [index for index, output in outputs.items() if output.ndim == 0]
    losses = [index for index in scalars if outputs[index] is loss]
    candidates = losses or scalars
    return (candidates[0],) if candidates else tuple(outputs)


def _sources(outputs: Mapping[int, torch.Tensor]) -> dict[int, list[int]]:
    """Returns `TracedCall.sources`, by a search of the autograd graph back from each output."""
    edges = {
        (output.grad_fn, output.output_nr): index
        for index, output in outputs.items()
        if output.grad_fn
    }
    sources: dict[int, list[int]] = {}
    for (start, _), index in edges.items():
        pending = [start]
        seen = {start}
        found: set[int] = set()
        while pending:
            for node, number in pending.pop().next_functions:
                if node is None:
                    continue
                if (node, number) in edges:
                    found.add(edges[node, number])
                elif node not in seen:
                    seen.add(node)
                    pending.append(node)
        sources[index] = sorted(found)
    in_order = TopologicalSorter(sources).static_order()
    return {index: sources[index] for index in in_order if sources[index]}
