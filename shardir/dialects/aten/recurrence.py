"""One direction of one recurrent layer, over the whole sequence. Only the batch is split.

    %y, %h, %c = aten.recurrence(%x, %h0, %c0, %w_ih, %w_hh) {cell = "lstm", ...}

`x` and `y` are `[length, batch, features]`, and each state is `[1, batch, features]`. The weights
are those of `nn.LSTM`, `nn.GRU` or `nn.RNN`, in their order there. The kernel runs under
`torch.autocast` if `autocast` names a dtype.

`recurrence_backward` takes the same operands, then `y`, and then a gradient for each result. It
gives the gradients of those operands that `wanted` marks. `y` tells which forward op it belongs to.
"""

from itertools import compress

from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Labels, Rule, Signature
from shardir.support.errors import ShardirError, did_you_mean

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
"""Each is also the name of torch's function for it."""

_LAYER = (
    "x: Tensor, state: List[Tensor], weights: List[Tensor], cell: str, has_biases: bool, "
    "autocast: Optional[ScalarType]"
)
_GRADIENTS = "out: Tensor, grads: List[Tensor], wanted: List[bool]"


@define("recurrence", own=f"({_LAYER}) -> many")
def recurrence(op: Signature) -> Rule:
    return op.rule((_operands(op), list(map(_labels, op.outputs))))


@define("recurrence_backward", own=f"({_LAYER}, {_GRADIENTS}) -> many")
def recurrence_backward(op: Signature) -> Rule:
    operands = _operands(op)
    return op.rule((operands, list(compress(operands, op.args["wanted"]))), reduce="sum")


def _operands(op: Signature) -> list[Labels]:
    if (cell := op.args["cell"]) not in CELLS:
        raise ShardirError(f"unknown cell {cell!r}{did_you_mean(cell, CELLS)}")
    return list(map(_labels, op.inputs))


def _labels(shape: Shape) -> Labels:
    """Returns the labels of any of the op's tensors. Only the weights have fewer than three dims."""
    return [None, "batch", None] if len(shape) == 3 else [None] * len(shape)
