"""Records each direction of each layer of an LSTM, a GRU or an RNN as one call.

Left alone, torch would loop over the positions. The program would then grow with the length, and
hold for no other length.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from shardir.backend.kernels.recurrence import Recurrence, gradients_of
from shardir.dialects.aten.recurrence import CELLS
from shardir.frontend.tracing.recorder import Traced
from shardir.frontend.tracing.tape import aten
from shardir.interop.autocast import AutocastState
from shardir.interop.private.attention import is_transforming
from shardir.interop.private.composites import composite, overriding

_LAYER = (
    "Tensor x, Tensor[] state, Tensor[] weights, str cell, bool has_biases, ScalarType? autocast"
)
_LIBRARY = torch.library.Library("shardir", "FRAGMENT")
_LIBRARY.define(f"recurrence({_LAYER}) -> Tensor[]")
_LIBRARY.define(
    f"recurrence_backward({_LAYER}, Tensor out, Tensor[] grads, bool[] wanted) -> Tensor[]"
)
FORWARD: Any = torch.ops.shardir.recurrence.default
BACKWARD: Any = torch.ops.shardir.recurrence_backward.default


def whole_recurrences() -> AbstractContextManager[None]:
    """Returns a context in which recurrent layers are recorded as `FORWARD` and `BACKWARD`."""
    return overriding({_op_of(cell): partial(_stack, cell) for cell in CELLS})


def _op_of(cell: str) -> Any:
    return getattr(aten, cell).input


def _stack(cell: str, *arguments: Any) -> tuple[Tensor, ...]:
    """Takes the place of `torch.lstm` and its kind, which run all layers of a module."""
    x, state, weights, has_biases, layers, dropout, trains, is_two_way, is_batch_first = arguments
    state = state if cell == "lstm" else [state]
    layer = Recurrence(cell, has_biases, _autocast_dtype(x))
    if not _is_plain(layer, [x, *state, *weights]):
        return composite(_op_of(cell), *arguments)  # which also raises torch's own errors
    directions = 2 if is_two_way else 1
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if is_batch_first else x
    last_states = []
    for depth in range(layers):
        if depth and dropout and trains:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for direction in range(directions):
            index = depth * directions + direction
            first = [each[index : index + 1] for each in state]
            own = weights[index * count : (index + 1) * count]
            y, *last = _Layer.apply(layer, x.flip(0) if direction else x, *first, *own)
            outputs.append(y.flip(0) if direction else y)
            last_states.append(last)
        x = torch.cat(outputs, 2) if is_two_way else outputs[0]
    x = x.transpose(0, 1) if is_batch_first else x
    return x, *map(torch.cat, zip(*last_states, strict=True))


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    autocast = AutocastState.current(x.device.type)
    return autocast.dtype if autocast.enabled and x.dtype != torch.float64 else None


def _is_plain(layer: Recurrence, operands: Sequence[Tensor]) -> bool:
    """Returns whether the call is part of the trace, and one that `FORWARD` can take."""
    x = operands[0]
    if not any(isinstance(each, Traced) for each in operands) or is_transforming():
        return False
    has_one_dtype = all(each.dtype == x.dtype for each in operands)
    is_sequence = x.ndim == 3 and x.is_floating_point() and x.numel() > 0
    return is_sequence and (has_one_dtype or layer.autocast is not None)


def _arguments(layer: Recurrence, operands: Sequence[Tensor]) -> tuple[Any, ...]:
    """Returns the arguments of `FORWARD`, with which those of `BACKWARD` begin."""
    x, *others = operands
    state = others[: layer.states]
    return x, state, others[layer.states :], layer.cell, layer.has_biases, layer.autocast


class _Layer(torch.autograd.Function):
    """Connects `FORWARD` to `BACKWARD` for autograd."""

    @staticmethod
    def forward(ctx: Any, layer: Recurrence, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        y, *last = FORWARD(*_arguments(layer, operands))
        ctx.save_for_backward(*operands, y.clone())  # the model may write to `y`
        return y, *last

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *operands, y = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():  # `create_graph=True`: the gradient is differentiated in turn
            found = _unrolled_gradients(ctx.layer, operands, grads, wanted)
        else:
            found = BACKWARD(*_arguments(ctx.layer, operands), y, grads, wanted)
        gradients = iter(found)
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def _unrolled_gradients(
    layer: Recurrence, operands: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
) -> Sequence[Tensor]:
    """Returns what `BACKWARD` does, from plain ops for each position, which have derivatives."""
    inputs = [each.view_as(each) for each in operands]
    results = layer.forward(inputs, partial(composite, _op_of(layer.cell)))
    return gradients_of(list(compress(inputs, wanted)), results, grads, create_graph=True)


@torch.library.impl(_LIBRARY, "recurrence", "CPU")
def _values(x: Tensor, state: list[Tensor], weights: list[Tensor], *kind: Any) -> list[Tensor]:
    """Computes a layer whose values Python reads."""
    results = Recurrence(*kind).forward([x, *state, *weights])
    return [result.to(_result_dtype(state, *kind)) for result in results]


@torch.library.register_fake(FORWARD, lib=_LIBRARY)
def _forward_shapes(x: Tensor, state: list[Tensor], _: list[Tensor], *kind: Any) -> list[Tensor]:
    shapes = (*x.shape[:2], state[0].shape[2]), *(each.shape for each in state)
    return [x.new_empty(shape, dtype=_result_dtype(state, *kind)) for shape in shapes]


def _result_dtype(
    state: Sequence[Tensor], cell: str, _has_biases: bool, autocast: torch.dtype | None
) -> torch.dtype:
    """Returns the dtype that plain ops would give. Gates keep a state as wide as it was."""
    if autocast is None:
        return state[-1].dtype
    return autocast if cell.startswith("rnn") else torch.promote_types(autocast, state[-1].dtype)


@torch.library.register_fake(BACKWARD, lib=_LIBRARY)
def _backward_shapes(
    x: Tensor, state: list[Tensor], weights: list[Tensor], *others: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in compress([x, *state, *weights], others[-1])]
