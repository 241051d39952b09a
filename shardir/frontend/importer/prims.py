"""Rewrites the `prims` ops that have no ATen twin. Exports and torch's decompositions use them.

Views and casts are in `views.py`.
"""

import math

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor
from shardir.frontend.importer.core import CoreBuilder, shape_of
from shardir.frontend.importer.rewrites import Args, first_argument, rewrite


@rewrite("prims.iota")
def _iota(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    start = args["start"]
    step = args["step"]
    end = start + step * out.shape[0]
    return b.aten("arange", shape=out.shape, dtype=out.dtype, start=start, end=end, step=step)


@rewrite("prims.broadcast_in_dim")
def _broadcast_in_dim(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    sizes = dict(zip(args["broadcast_dimensions"], shape_of(args["a"]), strict=True))
    unsqueezed = tuple(sizes.get(dim, 1) for dim in range(len(out.shape)))
    return b.expand(b.view(args["a"], unsqueezed), out.shape)


@rewrite("prims.reshape")
def _reshape(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.view(args["a"], out.shape)


@rewrite("prims.prod")
def _product(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """Merges the reduced dims into one, since ATen's `prod` takes no more."""
    x = b.cast(first_argument(args), out.dtype)
    shape = shape_of(first_argument(args))
    reduced = list(range(len(shape))) if args["dims"] is None else args["dims"]
    kept = [dim for dim in range(len(shape)) if dim not in reduced]
    x = b.permute(x, [*kept, *reduced])
    x = b.view(x, (*out.shape, math.prod(shape[dim] for dim in reduced)))
    return b.aten("prod", x, shape=out.shape, dim=len(out.shape), keepdim=False)


@rewrite("prims.div")
def _divide(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Keeps the quotient of integers an integer, where ATen's plain `div` gives a float."""
    scalar = Tensor((), out.dtype)
    left, right = (x if isinstance(x, SSAValue) else b.full(scalar, x) for x in args.values())
    rounding = {"rounding_mode": "trunc"} if out.dtype.startswith(("i", "u")) else {}
    return b.aten("div", left, right, shape=out.shape, dtype=out.dtype, **rounding)
