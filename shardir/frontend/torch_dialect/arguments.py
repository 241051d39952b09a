"""The shapes of a file's arguments, with what its `torch.bind_symbolic_shape` ops say of their `?` dims."""

import operator
from typing import Any

from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import MAX_ELEMENTS
from shardir.dialects.sizes import Size, Symbol, ceildiv
from shardir.errors import ShardirError
from shardir.frontend.torch_dialect.numbers import NUMBER_TYPES
from shardir.frontend.torch_dialect.open_dims import OPEN
from shardir.frontend.torch_dialect.reader import mlir, parse_type
from shardir.frontend.torch_dialect.symbols import Sizes, new_symbol

_OPERATORS = {
    mlir.AffineAddExpr: operator.add,
    mlir.AffineMulExpr: operator.mul,
    mlir.AffineModExpr: operator.mod,
    mlir.AffineFloorDivExpr: operator.floordiv,
    mlir.AffineCeilDivExpr: ceildiv,
}


def argument_sizes(block: Any) -> Sizes:
    """`block` is the body of a function."""
    ops = (view.operation for view in block.operations)
    bindings = {op.operands[0]: op for op in ops if op.name == "torch.bind_symbolic_shape"}
    symbols: dict[Any, Symbol] = {}
    shapes: list[Shape] = []
    for argument in block.arguments:
        tensor = parse_type(str(argument.type))
        if tensor is None and str(argument.type) not in NUMBER_TYPES:
            raise ShardirError(f"the function's arguments must be tensors or numbers, but one is a {argument.type}")
        if argument in bindings:
            shapes.append(_bound_shape(bindings[argument], symbols))
            continue
        shape = list(tensor.shape if tensor else ())
        for dim in (dim for dim, size in enumerate(shape) if size == OPEN):
            shape[dim] = symbols[argument, dim] = new_symbol(len(symbols))
        shapes.append(tuple(shape))
    return Sizes(tuple(shapes))


def _bound_shape(binding: Any, symbols: dict[Any, Symbol]) -> Shape:
    _, *used = binding.operands
    for value in (value for value in used if value not in symbols):
        if getattr(value.owner, "name", None) != "torch.symbolic_int":
            raise ShardirError("a shape must be bound to results of torch.symbolic_int")
        least, most = (value.owner.attributes[name].value for name in ("min_val", "max_val"))
        # The exporter's default minimum is 2, yet it lets its own programs take 1.
        symbols[value] = new_symbol(len(symbols), least if least > 2 else 1, most if most < MAX_ELEMENTS else None)
    dims = binding.attributes["shape_expressions"].value.results
    return tuple(_evaluated(dim, [symbols[value] for value in used]) for dim in dims)


def _evaluated(expr: Any, symbols: list[Symbol]) -> Size:
    if isinstance(expr, mlir.AffineConstantExpr):
        return expr.value
    if isinstance(expr, mlir.AffineSymbolExpr):
        return symbols[expr.position]
    return _OPERATORS[type(expr)](_evaluated(expr.lhs, symbols), _evaluated(expr.rhs, symbols))
