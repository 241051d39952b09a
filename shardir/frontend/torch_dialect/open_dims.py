"""The dims that a file's types leave open with a `?`."""

import math
from collections.abc import Iterable, Sequence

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
from shardir.errors import ShardirError
from shardir.frontend.importer.core import Core, Part, shape_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.tracing.tape import flat
from shardir.interop.assumptions import compare, decide, fixed, is_at_most

OPEN = -1
"""Stands for a `?` in a type."""


def has_symbols(args: Args) -> bool:
    items = flat(list(args.values()))
    return not is_static(size for item in items for size in (shape_of(item) if isinstance(item, SSAValue) else [item]))


def reshaped(source: Shape, size: Sequence[Size]) -> Shape:
    """The shape of a view. Torch's shape function would also assume how the dims match up, to find the strides."""
    count, known = math.prod(source), math.prod(dim for dim in size if dim != -1)
    shape = tuple(count // known if dim == -1 else dim for dim in size)
    if not decide(compare("eq", math.prod(shape), count)):
        raise ShardirError(f"a tensor of shape {list(source)} cannot be viewed as {list(size)}")
    return shape


def sliced(b: Core, args: Args) -> SSAValue:
    """A slice whose bounds are clamped when it runs. Torch's shape function would assume that they fit, or do not."""
    x = args["self"]
    dim = wrap_dim(args["dim"], len(shape_of(x)))
    size = shape_of(x)[dim]

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None or always_at_most(MAX_ELEMENTS, bound):
            return default if bound is None else size
        return minimum(bound, size) if is_at_most(0, bound) else maximum(bound + size, 0)

    start = position(args["start"], 0)
    return b.slice(x, dim, Part(start, maximum(start, position(args["end"], size)), fixed(args["step"])))


def completed(declared: Tensor | None, found: Tensor | None) -> Tensor | None:
    """A type of the file, with its open sizes filled in."""
    if declared is None or found is None or (OPEN not in declared.shape and is_static(found.shape)):
        return declared
    require_shape(declared.shape, found.shape)
    return Tensor(found.shape, declared.dtype)


def check_rules(ops: Iterable[Operation]) -> None:
    """Some shape functions check less than their kernels do. The rules then show which sizes must be equal."""
    for op in ops:
        try:
            _ = op.rule if isinstance(op, AtenOp) else None
        except MismatchError as error:
            if error.unequal:
                decide(compare("eq", *error.unequal))
            raise


def require_shape(declared: Sequence[int], found: Sequence[int]) -> None:
    pairs = zip(declared, found, strict=False)
    if len(declared) != len(found) or not all(a == OPEN or decide(compare("eq", a, b)) for a, b in pairs):
        written = ", ".join("?" if size == OPEN else str(size) for size in declared)
        raise ShardirError(f"the file says that the shape is [{written}], but it is {list(found)}")
