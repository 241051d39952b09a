"""Works out the sizes that a file's types leave open with a `?`.

Torch's shape functions do most of that (see `shape_functions.py`). Views and slices are done here,
because torch's functions for them assume more about the sizes than the result needs.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import MAX_ELEMENTS, Tensor
from shardir.dialects.rules.rule import MismatchError, wrap_dim
from shardir.dialects.sizes import (
    Size,
    always_at_most,
    is_static,
    maximum,
    minimum,
)
from shardir.frontend.importer.core import CoreBuilder, DimSlice, shape_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.tracing.tape import flat
from shardir.interop.assumptions import compare, decide, fixed, is_at_most
from shardir.support.errors import ShardirError

OPEN = -1
"""Stands for a `?` in a type."""


def has_symbols(args: Args) -> bool:
    """Whether an argument, or the shape of one, is symbolic."""
    sizes: list[Any] = []
    for item in flat(list(args.values())):
        sizes += shape_of(item) if isinstance(item, SSAValue) else [item]
    return not is_static(sizes)


def reshaped(source: Shape, size: Sequence[Size]) -> Shape:
    """Returns the shape of a view whose `size` may hold a -1.

    Torch's shape function would also assume how the dims match up, to find the strides.
    """
    count = math.prod(source)
    known = math.prod(dim for dim in size if dim != -1)
    shape = tuple(count // known if dim == -1 else dim for dim in size)
    if not decide(compare("eq", math.prod(shape), count)):
        raise ShardirError(f"a tensor of shape {list(source)} cannot be viewed as {list(size)}")
    return shape


def sliced(b: CoreBuilder, args: Args) -> SSAValue:
    """Emits a slice whose bounds are clamped when it runs.

    Torch's shape function would assume that they fit, or that they do not.
    """
    x = args["self"]
    dim = wrap_dim(args["dim"], len(shape_of(x)))
    size = shape_of(x)[dim]

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if always_at_most(MAX_ELEMENTS, bound):  # how torch writes an open end
            return size
        return minimum(bound, size) if is_at_most(0, bound) else maximum(bound + size, 0)

    start = position(args["start"], 0)
    stop = maximum(start, position(args["end"], size))
    return b.slice(x, dim, DimSlice(start, stop, fixed(args["step"])))


def completed(declared: Tensor | None, found: Tensor | None) -> Tensor | None:
    """Returns a type that the file has `declared`, with the sizes that were `found` for it."""
    if declared is None or found is None or (OPEN not in declared.shape and is_static(found.shape)):
        return declared
    require_shape(declared.shape, found.shape)
    return Tensor(found.shape, declared.dtype)


def check_rules(ops: Iterable[Operation]) -> None:
    """Raises if the operands of an op do not fit its sharding rule.

    Some shape functions check less than their kernels do. The rules then show which sizes must be
    equal.
    """
    for op in ops:
        try:
            _ = op.rule if isinstance(op, AtenOp) else None
        except MismatchError as error:
            if error.unequal:
                decide(compare("eq", *error.unequal))  # noted, for the search for sizes
            raise


def require_shape(declared: Sequence[int], found: Sequence[int]) -> None:
    """Raises unless a shape agrees with all the sizes that the file states for it."""
    stated = ((size, own) for size, own in zip(declared, found, strict=False) if size != OPEN)
    if len(declared) == len(found) and all(decide(compare("eq", *pair)) for pair in stated):
        return
    written = ", ".join("?" if size == OPEN else str(size) for size in declared)
    raise ShardirError(f"the file says that the shape is [{written}], but it is {list(found)}")
