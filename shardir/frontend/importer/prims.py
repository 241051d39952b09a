"""The `prims` ops that exports contain, as the ATen ops that they stand for. Views and casts are in `rewrites.py`."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor
from shardir.frontend.importer.core import Core, shape_of
from shardir.frontend.importer.rewrites import REWRITES, Args, first, rewrite
from shardir.frontend.tracing.tape import named
from shardir.interop.private.tracing import OpOverload, find_op, schema_of

_Arguments = Callable[..., tuple[list[Any], Args]]


def _reduction(inp: SSAValue, dims: list[int] | None, output_dtype: object) -> tuple[list[Any], Args]:
    return [inp, dims or []], {}


def _variance(inp: SSAValue, dims: list[int], correction: float | None, output_dtype: object) -> tuple[list[Any], Args]:
    return [inp, dims], {"correction": correction}


_EQUIVALENTS: dict[str, tuple[str, _Arguments]] = {
    "sum": ("sum.dim_IntList", _reduction),
    "amax": ("amax", _reduction),
    "amin": ("amin", _reduction),
    "var": ("var.correction", _variance),
    "transpose": ("permute", lambda a, permutation: ([a, permutation], {})),
    "rev": ("flip", lambda a, dims: ([a, dims], {})),
    "cat": ("cat", lambda tensors, dim: ([tensors, dim], {})),
    "where": ("where.self", lambda pred, a, b: ([pred, a, b], {})),
    "clone": ("clone", lambda self, memory_format: ([self], {})),
}
_RENAMED = {"pow": "pow.Tensor_Tensor", "erf_inv": "erfinv"}


def as_aten(op: OpOverload, args: Args) -> tuple[OpOverload, Args]:
    """Any other op stays as it is."""
    namespace, _, name = schema_of(op).name.partition(".")
    if namespace != "prims" or schema_of(op).name in REWRITES:
        return op, args
    if name in _EQUIVALENTS:
        target, arguments = _EQUIVALENTS[name]
        found, (positional, keywords) = find_op(f"aten.{target}"), arguments(*args.values())
    elif all(argument.type == "Tensor" for argument in schema_of(op).arguments):  # pointwise
        name = _RENAMED.get(name, name)
        found, positional, keywords = find_op(f"aten.{name}.Tensor") or find_op(f"aten.{name}"), [*args.values()], {}
    else:
        return op, args
    return (op, args) if found is None else (found, named(found, positional, keywords))


@rewrite("prims.iota")
def _iota(b: Core, args: Args, out: Tensor) -> SSAValue:
    start, step = args["start"], args["step"]
    return b.aten("arange", shape=out.shape, dtype=out.dtype, start=start, end=start + step * out.shape[0], step=step)


@rewrite("prims.broadcast_in_dim")
def _broadcast_in_dim(b: Core, args: Args, out: Tensor) -> SSAValue:
    sizes = dict(zip(args["broadcast_dimensions"], shape_of(args["a"]), strict=True))
    return b.expand(b.view(args["a"], tuple(sizes.get(dim, 1) for dim in range(len(out.shape)))), out.shape)


@rewrite("prims.reshape")
def _reshape(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.view(args["a"], out.shape)


@rewrite("prims.prod")
def _product(b: Core, args: Args, out: Tensor) -> SSAValue:
    """ATen's takes one dim, so the reduced dims are first made one."""
    x, shape = b.cast(first(args), out.dtype), shape_of(first(args))
    reduced = list(range(len(shape))) if args["dims"] is None else args["dims"]
    x = b.permute(x, [*(dim for dim in range(len(shape)) if dim not in reduced), *reduced])
    x = b.view(x, (*out.shape, math.prod(shape[dim] for dim in reduced)))
    return b.aten("prod", x, shape=out.shape, dim=len(out.shape), keepdim=False)


@rewrite("prims.div")
def _divide(b: Core, args: Args, out: Tensor) -> SSAValue | None:
    """It truncates integers, where ATen's gives a float."""
    left, right = (x if isinstance(x, SSAValue) else b.full(Tensor((), out.dtype), x) for x in args.values())
    rounding = {"rounding_mode": "trunc"} if out.dtype.startswith(("i", "u")) else {}
    return b.aten("div", left, right, shape=out.shape, dtype=out.dtype, **rounding)
