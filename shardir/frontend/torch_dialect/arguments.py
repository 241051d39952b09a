"""Reads the shapes of a file's arguments, with a symbol for each size that is left open.

A `torch.bind_symbolic_shape` op may say which symbols an argument's `?` dims are made of. Without
one, each `?` gets a symbol of its own.
"""

import operator
from typing import Any

from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import MAX_ELEMENTS
from shardir.dialects.sizes import Size, Symbol, ceildiv
from shardir.frontend.torch_dialect.bindings import mlir, parse_type
from shardir.frontend.torch_dialect.numbers import NUMBER_TYPES
from shardir.frontend.torch_dialect.open_dims import OPEN
from shardir.frontend.torch_dialect.size_search import ArgumentSizes, new_symbol
from shardir.support.errors import ShardirError

_OPERATORS = {
    mlir.AffineAddExpr: operator.add,
    mlir.AffineMulExpr: operator.mul,
    mlir.AffineModExpr: operator.mod,
    mlir.AffineFloorDivExpr: operator.floordiv,
    mlir.AffineCeilDivExpr: ceildiv,
}


def argument_sizes(block: Any) -> ArgumentSizes:
    """Returns the first guess at the shapes of the arguments of a function's `block`."""
    ops = (view.operation for view in block.operations)
    bindings = {op.operands[0]: op for op in ops if op.name == "torch.bind_symbolic_shape"}
    symbols: dict[Any, Symbol] = {}
    shapes: list[Shape] = []
    for argument in block.arguments:
        tensor = parse_type(str(argument.type))
        if tensor is None and str(argument.type) not in NUMBER_TYPES:
            raise ShardirError(
                f"the function's arguments must be tensors or numbers, but one is a {argument.type}"
            )
        if argument in bindings:
            shapes.append(_bound_shape(bindings[argument], symbols))
            continue
        shape = list(tensor.shape if tensor else ())
        for dim, size in enumerate(shape):
            if size == OPEN:
                shape[dim] = symbols[argument, dim] = new_symbol(len(symbols))
        shapes.append(tuple(shape))
    return ArgumentSizes(tuple(shapes))


def _bound_shape(binding: Any, symbols: dict[Any, Symbol]) -> Shape:
    """Returns the shape that a `torch.bind_symbolic_shape` gives, and adds to `symbols`."""
    _, *used = binding.operands
    for value in used:
        if value not in symbols:
            symbols[value] = _declared_symbol(value.owner, len(symbols))
    dims = binding.attributes["shape_expressions"].value.results
    return tuple(_evaluated(dim, [symbols[value] for value in used]) for dim in dims)


def _declared_symbol(op: Any, index: int) -> Symbol:
    if getattr(op, "name", None) != "torch.symbolic_int":
        raise ShardirError("a shape must be bound to results of torch.symbolic_int")
    least = op.attributes["min_val"].value
    most = op.attributes["max_val"].value
    # The exporter's default minimum is 2, yet it lets its own programs take 1.
    return new_symbol(index, least if least > 2 else 1, most if most < MAX_ELEMENTS else None)


def _evaluated(expr: Any, symbols: list[Symbol]) -> Size:
    """Returns an affine expression of MLIR's as a size."""
    if isinstance(expr, mlir.AffineConstantExpr):
        return expr.value
    if isinstance(expr, mlir.AffineSymbolExpr):
        return symbols[expr.position]
    return _OPERATORS[type(expr)](_evaluated(expr.lhs, symbols), _evaluated(expr.rhs, symbols))
