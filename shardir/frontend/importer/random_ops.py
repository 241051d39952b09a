"""Rewrites random ops as fills that take no operands, so that each rank can draw its own shard."""

from collections.abc import Sequence
from functools import partial

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor
from shardir.frontend.importer.core import CoreBuilder
from shardir.frontend.importer.rewrites import Args, first_argument, rewrite
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.tensor_meta import Meta


def _random_fill(
    name: str, parameters: Sequence[str], b: CoreBuilder, args: Args, out: Tensor
) -> SSAValue:
    """Emits the fill `name`, with the call's arguments that `parameters` names as attributes."""
    attributes = {parameter: args.get(parameter, 0) for parameter in parameters}
    filled = first_argument(args)
    stride = b.strides.get(filled) if b.exact and isinstance(filled, SSAValue) else None
    if stride is not None and stride != Meta.dense(out.shape, DTYPES[out.dtype]).stride:
        attributes["stride"] = stride  # torch draws in the order of memory
    return b.draw(name, [], [out], **attributes)[0]


_FILLS = {
    "rand rand_like": ("rand", ()),
    "randn randn_like": ("randn", ()),
    "randint randint_like.default randint_like.low_dtype": ("randint", ("low", "high")),
    "bernoulli.p": ("bernoulli", ("p",)),
    "uniform": ("uniform", ("from", "to")),
    "normal_functional normal.float_float": ("normal", ("mean", "std")),
    "shardir.trunc_normal": ("trunc_normal", ("mean", "std", "a", "b")),
}
"""For some ATen ops, the fill that they become and the parameters of its distribution."""

for _ops, (_fill, _parameters) in _FILLS.items():
    rewrite(_ops)(partial(_random_fill, _fill, _parameters))


@rewrite("bernoulli.default bernoulli.Tensor")
def _bernoulli(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites a draw with a tensor of probabilities as `rand() < p`.

    That gives other numbers than torch's kernel, so an exact program keeps the op.
    """
    if b.exact:
        return None
    (uniform,) = b.draw("rand", [], [Tensor(out.shape, "f32")])
    return b.cast(b.aten("lt", uniform, args.get("p", args["self"]), dtype="i1"), out.dtype)


@rewrite("native_dropout")
def _dropout(b: CoreBuilder, args: Args, out: Tensor, mask: Tensor) -> Sequence[SSAValue]:
    """Rewrites dropout as a random mask and two products."""
    if args["train"] is False:
        return args["input"], b.full(mask, True)
    (kept,) = b.draw("bernoulli", [], [mask], p=1 - args["p"])
    scale = 1 / (1 - args["p"]) if args["p"] < 1 else 0
    return b.aten("mul", b.aten("mul", kept, args["input"]), other=scale), kept
