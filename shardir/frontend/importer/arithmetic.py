"""Ops that hide a bias, a count or a random draw, rewritten so that each part can be sharded by its own rule."""

import math
from collections.abc import Sequence
from functools import partial

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast
from shardir.dialects.aten.losses import MEAN, NONE
from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.dialects.rules.rule import wrap_dim
from shardir.frontend.importer.core import Core, shape_of
from shardir.frontend.importer.rewrites import Args, first, rewrite
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.tracing import Meta


def _wide(dtype: str) -> str:
    """The dtype in which torch's kernels add up elements of `dtype`."""
    return "f32" if dtype in ("f16", "bf16") else dtype


def _dims(args: Args) -> list[int]:
    rank = len(shape_of(args["self"]))
    return sorted({wrap_dim(dim, rank) for dim in args["dim"]}) if args.get("dim") and rank else list(range(rank))


@rewrite("sum.default sum.dim_IntList")
def _sum(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.sum(b.cast(args["self"], out.dtype), _dims(args), args.get("keepdim", False))


@rewrite("mean.default mean.dim")
def _mean(b: Core, args: Args, out: Tensor) -> SSAValue:
    total = b.sum(b.cast(args["self"], _wide(out.dtype)), dims := _dims(args), args.get("keepdim", False))
    return b.cast(b.aten("div", total, other=math.prod(shape_of(args["self"])[dim] for dim in dims)), out.dtype)


def _product_and_bias(name: str, b: Core, args: Args, out: Tensor) -> SSAValue:
    bias, left, right, *_ = args.values()
    result = b.aten(name, left, right, shape=out.shape, dtype=out.dtype)
    result = result if args["alpha"] == 1 else b.aten("mul", result, other=args["alpha"])
    if args["beta"] == 0:
        return result
    return b.aten("add", result, bias, dtype=out.dtype, **({} if args["beta"] == 1 else {"alpha": args["beta"]}))


for _fused, _product in {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}.items():
    rewrite(f"{_fused}.default")(partial(_product_and_bias, _product))


@rewrite("log_sigmoid_forward.default")
def _log_sigmoid(b: Core, args: Args, out: Tensor, buffer: Tensor) -> Sequence[SSAValue]:
    """Computes the second result, `exp(-abs(x))`, explicitly: the backward reads it, and CUDA's kernel omits it."""
    x = b.cast(args["self"], _wide(out.dtype))
    tail = b.aten("exp", b.aten("neg", b.aten("abs", x)))
    result = b.aten("sub", b.aten("clamp", x, min=None, max=0), b.aten("log1p", tail))
    return b.cast(result, out.dtype), b.cast(tail, buffer.dtype)


def _nll_operands(args: Args, *names: str) -> tuple[list[SSAValue], Args]:
    attributes = {"reduction": NONE, "ignore_index": args["ignore_index"]}
    absent = {"weight": None} if args["weight"] is None else {}
    return [args[name] for name in names if args[name] is not None], attributes | absent


def _nll_loss(name: str, b: Core, args: Args, out: Tensor, weight: Tensor) -> Sequence[SSAValue] | None:
    """A mean becomes a sum and a count. The count needs only the labels, so it is known before any microbatch runs."""
    if args["reduction"] == NONE or len(shape_of(args["self"])) == 1:
        return None
    operands, attributes = _nll_operands(args, "self", "target", "weight")
    target, dtype = args["target"], _wide(out.dtype)
    losses, _ = b.op(name, operands, [tensor_type(shape_of(target), out.dtype), tensor_type(*weight)], **attributes)
    ignored = b.aten("eq", target, dtype="i1", other=args["ignore_index"])
    if args["weight"] is None:
        weights = b.cast(b.aten("logical_not", ignored), dtype)
    else:
        classes = b.cast(b.aten("masked_fill", target, ignored, dtype=tensor_of(target).dtype, value=0), "i64")
        weights = b.aten("index", b.cast(args["weight"], dtype), classes, shape=shape_of(target), dtype=dtype)
        weights = b.aten("masked_fill", weights, ignored, dtype=dtype, value=0)
    total, count = b.sum(b.cast(losses, dtype)), b.sum(weights)
    loss = b.aten("div", total, count) if args["reduction"] == MEAN else total
    return b.cast(loss, out.dtype), b.rounded(count, weight.dtype)


def _nll_loss_backward(name: str, b: Core, args: Args, out: Tensor) -> SSAValue | None:
    if args["reduction"] == NONE or len(out.shape) == 1:
        return None
    grad, dtype = b.view(args["grad_output"], ()), _wide(out.dtype)
    if args["reduction"] == MEAN:
        grad = b.cast(b.aten("div", b.cast(grad, dtype), b.cast(args["total_weight"], dtype)), out.dtype)
    operands, attributes = _nll_operands(args, "self", "target", "weight")
    grad, unused = b.expand(grad, shape_of(args["target"])), b.full(Tensor((), out.dtype), 0)
    return b.aten(name, grad, *operands, unused, shape=out.shape, dtype=out.dtype, **attributes)


for _loss in ("nll_loss", "nll_loss2d"):
    rewrite(f"{_loss}_forward.default")(partial(_nll_loss, f"{_loss}_forward"))
    rewrite(f"{_loss}_backward.default")(partial(_nll_loss_backward, f"{_loss}_backward"))


def _mean_loss(name: str, b: Core, args: Args, out: Tensor) -> SSAValue | None:
    if args["reduction"] != MEAN:
        return None
    operands = [value for value in args.values() if isinstance(value, SSAValue)]
    attributes = {key: value for key, value in args.items() if not isinstance(value, SSAValue)}
    attributes["reduction"] = NONE
    shape = broadcast(*map(shape_of, operands))
    if name.endswith("backward"):
        operands[0] = b.expand(b.aten("div", operands[0], other=math.prod(shape)), shape)
        return b.aten(name, *operands, shape=out.shape, dtype=out.dtype, **attributes)
    return _mean(b, {"self": b.aten(name, *operands, dtype=out.dtype, **attributes)}, out)


for _loss in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"):
    for _name in (_loss, f"{_loss}_backward", *([f"{_loss}_with_logits"] if _loss.startswith("binary") else [])):
        rewrite(f"{_name}.default")(partial(_mean_loss, _name))


def _random_fill(name: str, keys: Sequence[str], b: Core, args: Args, out: Tensor) -> SSAValue:
    attributes = {key: args.get(key, 0) for key in keys}
    stride = b.strides.get(first(args)) if b.exact and isinstance(first(args), SSAValue) else None
    if stride is not None and stride != Meta.dense(out.shape, DTYPES[out.dtype]).stride:
        attributes["stride"] = stride
    return b.draw(name, [], [out], **attributes)[0]


rewrite("rand rand_like")(partial(_random_fill, "rand", ()))
rewrite("randn randn_like")(partial(_random_fill, "randn", ()))
rewrite("randint randint_like.default randint_like.low_dtype")(partial(_random_fill, "randint", ("low", "high")))
rewrite("bernoulli.p")(partial(_random_fill, "bernoulli", ("p",)))
rewrite("uniform")(partial(_random_fill, "uniform", ("from", "to")))
rewrite("normal_functional normal.float_float")(partial(_random_fill, "normal", ("mean", "std")))
rewrite("shardir.trunc_normal")(partial(_random_fill, "trunc_normal", ("mean", "std", "a", "b")))


@rewrite("bernoulli.default bernoulli.Tensor")
def _bernoulli(b: Core, args: Args, out: Tensor) -> SSAValue | None:
    if b.exact:
        return None
    (uniform,) = b.draw("rand", [], [Tensor(out.shape, "f32")])
    return b.cast(b.aten("lt", uniform, args.get("p", args["self"]), dtype="i1"), out.dtype)


@rewrite("native_dropout")
def _dropout(b: Core, args: Args, out: Tensor, mask: Tensor) -> Sequence[SSAValue]:
    if args["train"] is False:
        return args["input"], b.full(mask, True)
    (kept,) = b.draw("bernoulli", [], [mask], p=1 - args["p"])
    scale = 1 / (1 - args["p"]) if args["p"] < 1 else 0
    return b.aten("mul", b.aten("mul", kept, args["input"]), other=scale), kept
