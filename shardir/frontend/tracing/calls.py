"""One call of a model in the user's own loop, whose backward pass starts from gradients of the model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch

from shardir.frontend.guards.template import UNPICKLABLE, Templates
from shardir.frontend.tracing.recorder import Recorder
from shardir.frontend.tracing.tape import Value
from shardir.interop import trees
from shardir.support.errors import ShardirError


class CallRequest(NamedTuple):
    """What a trace of a call is asked for. Outputs go by their position among the tensors of the model's result."""

    with_grad: bool
    """Whether autograd is on. Without it, the rest does not count."""
    inputs: tuple[int, ...] = ()
    """The batch's tensors that require a gradient."""
    seeded: tuple[int, ...] | None = None
    """The outputs that will get gradients. If that is not known, or cannot be so, the trace guesses."""
    can_pause: bool = True
    """Whether a program can wait for those gradients midway. A loop over microbatches cannot."""
    has_seeds: bool = False
    """They are at hand. Else a program that cannot pause has a backward pass only for a loss, which can be rescaled."""
    unreduced: bool = False
    """Whether to leave the parameters' gradients as partial sums."""


class CallResult(NamedTuple):
    value: Any
    objects: Sequence[Any]
    """Those among the arguments that the call may have changed, such as a KV cache."""
    changes: Any
    """What it has done to the lists and dicts among them."""


@dataclass
class TracedCall:
    """All but `seeds` and `input_gradients` outlives the trace."""

    templates: Templates
    result: bytes
    """A template of the model's result, the attributes that it leaves the arguments' objects with, and its changes."""
    differentiable: tuple[bool, ...]
    """For each output."""
    sources: dict[int, list[int]]
    """The outputs that an output was computed from, with no other between. Each comes after its own."""
    seeded: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    """Those that the outputs may have a gradient for."""
    seeds: list[Value] = field(default_factory=list)
    input_gradients: dict[int, Value] = field(default_factory=dict)
    turn: int = 0
    """The time at which the forward pass ended."""


def traced_call(
    result: CallResult, request: CallRequest, recorder: Recorder, earlier: Sequence[int]
) -> TracedCall:
    """`earlier` has the `id` of each object that was there before the call."""
    templates, item = (
        Templates(),
        (result.value, [vars(each) for each in result.objects], result.changes),
    )
    positions = dict.fromkeys(earlier) | {
        id(each): index for index, each in enumerate(result.objects)
    }
    try:
        data = templates.dump(
            item, positions, lambda tensor: None if recorder.owns(tensor) else tensor
        )
    except UNPICKLABLE as error:
        raise ShardirError(
            f"the model returns an object that a compiled program cannot make ({error})"
        ) from None
    outputs = templates.computed
    plain = {
        id(tensor) for tensor in trees.flatten(result.value, lossy=True)[0]
    }  # not inside a KV cache or the like
    returned = {
        index: output
        for index, output in enumerate(outputs)
        if output.requires_grad and id(output) in plain
    }
    call = TracedCall(
        templates, data, tuple(output.requires_grad for output in outputs), _sources(returned)
    )
    seeded = request.seeded
    if seeded is None or not all(
        index < len(outputs) and call.differentiable[index] for index in seeded
    ):
        seeded = _guess(returned, (trees.fields_of(result.value) or {}).get("loss"))
    is_loss = len(seeded) == 1 and outputs[seeded[0]].ndim == 0
    call.seeded = seeded if request.can_pause or request.has_seeds or is_loss else ()
    return call


def _guess(outputs: Mapping[int, torch.Tensor], loss: object) -> tuple[int, ...]:
    """Returns the scalar that is called the loss, or else the first scalar, or else all outputs."""
    scalars = [index for index, output in outputs.items() if output.ndim == 0]
    return tuple(([index for index in scalars if outputs[index] is loss] or scalars)[:1] or outputs)


def _sources(outputs: Mapping[int, torch.Tensor]) -> dict[int, list[int]]:
    edges = {
        (output.grad_fn, output.output_nr): index
        for index, output in outputs.items()
        if output.grad_fn
    }
    sources: dict[int, list[int]] = {}
    for (start, _), index in edges.items():
        pending, seen, found = [start], {start}, set[int]()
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
    return {
        index: sources[index]
        for index in TopologicalSorter(sources).static_order()
        if sources[index]
    }
