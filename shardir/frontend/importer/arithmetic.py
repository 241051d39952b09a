"""Rewrites ops that hide a bias or a count, so that each part can be sharded by its own rule.

Split ranks each hold a term of a product or a sum. A bias that a fused op adds would be added on
every rank, and a mean would divide by the rank's own count.
"""

import math
from collections.abc import Sequence
from functools import partial

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast
from shardir.dialects.aten.losses import MEAN, NONE
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.rules.rule import wrap_dim
from shardir.frontend.importer.core import CoreBuilder, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite


def _accumulation_dtype(dtype: str) -> str:
    """Returns the dtype in which torch's kernels add up elements of `dtype`."""
    return "f32" if dtype in ("f16", "bf16") else dtype


def _reduced_dims(args: Args) -> list[int]:
    """Returns the dims that a reduction names. To name none is to name all."""
    rank = len(shape_of(args["self"]))
    if args.get("dim") and rank:
        return sorted({wrap_dim(dim, rank) for dim in args["dim"]})
    return list(range(rank))


@rewrite("sum.default sum.dim_IntList")
def _sum(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.sum(b.cast(args["self"], out.dtype), _reduced_dims(args), args.get("keepdim", False))


@rewrite("mean.default mean.dim")
def _mean(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    dims = _reduced_dims(args)
    x = b.cast(args["self"], _accumulation_dtype(out.dtype))
    total = b.sum(x, dims, args.get("keepdim", False))
    count = math.prod(shape_of(x)[dim] for dim in dims)
    return b.cast(b.aten("div", total, other=count), out.dtype)


def _product_and_bias(product: str, b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """Spells out `alpha * product(left, right) + beta * bias`."""
    bias, left, right, *_ = args.values()
    result = b.aten(product, left, right, shape=out.shape, dtype=out.dtype)
    if args["alpha"] != 1:
        result = b.aten("mul", result, other=args["alpha"])
    if args["beta"] == 0:
        return result
    scaling = {} if args["beta"] == 1 else {"alpha": args["beta"]}
    return b.aten("add", result, bias, dtype=out.dtype, **scaling)


for _fused, _product in {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}.items():
    rewrite(f"{_fused}.default")(partial(_product_and_bias, _product))


@rewrite("log_sigmoid_forward.default")
def _log_sigmoid(b: CoreBuilder, args: Args, out: Tensor, buffer: Tensor) -> Sequence[SSAValue]:
    """Spells out the op, so that its second result, `exp(-abs(x))`, exists on every device.

    The backward reads that result, and CUDA's kernel omits it.
    """
    x = b.cast(args["self"], _accumulation_dtype(out.dtype))
    tail = b.aten("exp", b.aten("neg", b.aten("abs", x)))
    result = b.aten("sub", b.aten("clamp", x, min=None, max=0), b.aten("log1p", tail))
    return b.cast(result, out.dtype), b.cast(tail, buffer.dtype)


def _unreduced_nll(args: Args) -> tuple[list[SSAValue], Args]:
    """Returns the operands and the attributes of the same NLL loss without its reduction."""
    operands = [args["self"], args["target"]]
    attributes = {"reduction": NONE, "ignore_index": args["ignore_index"]}
    if args["weight"] is None:
        return operands, attributes | {"weight": None}
    return [*operands, args["weight"]], attributes


def _nll_loss(
    name: str, b: CoreBuilder, args: Args, out: Tensor, total_weight: Tensor
) -> Sequence[SSAValue] | None:
    """Rewrites a reduced NLL loss as a loss for each label, their sum, and a count.

    The count needs only the labels, so it is known before any microbatch runs.
    """
    if args["reduction"] == NONE or len(shape_of(args["self"])) == 1:
        return None
    operands, attributes = _unreduced_nll(args)
    types = [tensor_type(shape_of(args["target"]), out.dtype), tensor_type(*total_weight)]
    losses, _ = b.op(name, operands, types, **attributes)
    dtype = _accumulation_dtype(out.dtype)
    weights = _label_weights(b, args, dtype)
    total = b.sum(b.cast(losses, dtype))
    count = b.sum(weights)
    loss = b.aten("div", total, count) if args["reduction"] == MEAN else total
    # The backward divides by the count, which half precision would round.
    return b.cast(loss, out.dtype), b.rounded(count, total_weight.dtype)


def _label_weights(b: CoreBuilder, args: Args, dtype: str) -> SSAValue:
    """Returns how much each label counts: 0 if it is ignored, and else its class's weight, or 1."""
    target = args["target"]
    ignored = b.aten("eq", target, dtype="i1", other=args["ignore_index"])
    if args["weight"] is None:
        return b.cast(b.aten("logical_not", ignored), dtype)
    # An ignored label, such as -100, is no valid index.
    in_range = b.aten("masked_fill", target, ignored, dtype=tensor_of(target).dtype, value=0)
    classes = b.cast(in_range, "i64")
    class_weights = b.cast(args["weight"], dtype)
    weights = b.aten("index", class_weights, classes, shape=shape_of(target), dtype=dtype)
    return b.aten("masked_fill", weights, ignored, dtype=dtype, value=0)


def _nll_loss_backward(name: str, b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites the backward of an NLL loss as that of the loss for each label.

    That does not read the total weight, which would make it wait for all microbatches.
    """
    if len(out.shape) == 1:
        return None
    grad = args["grad_output"] if args["reduction"] == NONE else b.view(args["grad_output"], ())
    if args["reduction"] == MEAN:
        dtype = _accumulation_dtype(out.dtype)
        grad = b.aten("div", b.cast(grad, dtype), b.cast(args["total_weight"], dtype))
        grad = b.cast(grad, out.dtype)
    operands, attributes = _unreduced_nll(args)
    grad = b.expand(grad, shape_of(args["target"]))
    unused_weight = b.full(Tensor((), out.dtype), 0)
    return b.aten(
        name, grad, *operands, unused_weight, shape=out.shape, dtype=out.dtype, **attributes
    )


for _loss in ("nll_loss", "nll_loss2d"):
    rewrite(f"{_loss}_forward.default")(partial(_nll_loss, f"{_loss}_forward"))
    rewrite(f"{_loss}_backward.default")(partial(_nll_loss_backward, f"{_loss}_backward"))


def _mean_loss(name: str, b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites the mean of a pointwise loss, or its backward, in terms of the unreduced loss."""
    if args["reduction"] != MEAN:
        return None
    operands = [value for value in args.values() if isinstance(value, SSAValue)]
    attributes = {key: value for key, value in args.items() if not isinstance(value, SSAValue)}
    attributes["reduction"] = NONE
    shape = broadcast(*map(shape_of, operands))
    if name.endswith("backward"):
        grad = b.aten("div", operands[0], other=math.prod(shape))
        operands[0] = b.expand(grad, shape)
        return b.aten(name, *operands, shape=out.shape, dtype=out.dtype, **attributes)
    losses = b.aten(name, *operands, dtype=out.dtype, **attributes)
    return _mean(b, {"self": losses}, out)


for _loss in (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
):
    for _name in (_loss, f"{_loss}_backward"):
        rewrite(f"{_name}.default")(partial(_mean_loss, _name))
_WITH_LOGITS = "binary_cross_entropy_with_logits"
rewrite(f"{_WITH_LOGITS}.default")(partial(_mean_loss, _WITH_LOGITS))
