"""Runs the random ops that take no operands, and only fill a new tensor from a generator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Values, evaluate
from shardir.interop.dtypes import DTYPES

FILLS: dict[str, Callable[[Tensor, Generator, Callable[..., Any]], object]] = {
    "aten.bernoulli": lambda x, g, arg: x.bernoulli_(arg("p", 0.5), generator=g),
    "aten.uniform": lambda x, g, arg: x.uniform_(arg("from", 0.0), arg("to", 1.0), generator=g),
    "aten.normal": lambda x, g, arg: x.normal_(arg("mean", 0.0), arg("std", 1.0), generator=g),
    "aten.rand": lambda x, g, arg: x.uniform_(generator=g),
    "aten.randn": lambda x, g, arg: x.normal_(generator=g),
    "aten.randint": lambda x, g, arg: x.random_(arg("low", 0), arg("high"), generator=g),
    "aten.trunc_normal": lambda x, g, arg: torch.nn.init.trunc_normal_(
        x, arg("mean", 0.0), arg("std", 1.0), arg("a", -2.0), arg("b", 2.0), generator=g
    ),
}
"""For each op, how to fill `x` from the generator `g`. `arg` looks up the op's attributes."""


GeneratorSource = Callable[[], Generator]
"""Returns the generator for one run of a random op."""


def build_fill(
    op: AtenOp, source: GeneratorSource, device: torch.device | None, symbols: Values
) -> Callable[[], Tensor]:
    """Returns a function that draws the op's result, for these values of the symbols.

    The result goes to `device`. Without one, the op only advances the generator.
    """
    shape = evaluate(tensor_of(op.results[0]).shape, symbols)
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    args = {name: evaluate(value, symbols) for name, value in op.args.items()}
    fill = FILLS[op.name]
    order, has_gaps = arrangement(shape, args.get("stride"))
    with_gaps = (*shape, 2 if has_gaps else 1)

    def run() -> Tensor:
        generator = source()
        memory = torch.empty_permuted(with_gaps, order, dtype=dtype, device=generator.device)
        tensor = memory[..., 0]
        fill(tensor, generator, args.get)
        return tensor.to(device, copy=has_gaps) if device else tensor

    return run


def arrangement(shape: Shape, stride: Shape | None) -> tuple[list[int], bool]:
    """Returns the order in memory of a tensor's dims, and whether its elements have gaps between.

    That is all that decides which element gets which of torch's numbers. The order has one more
    dim, the innermost, for the gaps.
    """
    if stride is None or len(stride) != len(shape):
        return list(range(len(shape) + 1)), False
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    outermost_first = sorted(range(len(shape)), key=lambda dim: -stride[dim])
    return [*outermost_first, len(shape)], extent > math.prod(shape)
