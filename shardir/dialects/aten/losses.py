"""Losses. A mean depends on the whole batch, so the importer writes it as a sum and a count."""

from shardir.dialects.aten.labels import broadcast_to, dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature

NONE = 0
"""The `reduction` of a loss that keeps a value for each element."""
MEAN = 1
SUM = 2
"""The values of the argument `reduction`, as torch numbers them."""

_NO_CLASS = -(1 << 31)
"""The `ignore_index` under which a rank skips a target. No class has this index."""
_MARGINS = ("multi_margin_loss", "multilabel_margin_loss_forward")
_MARGINS_BACKWARD = ("multi_margin_loss_backward", "multilabel_margin_loss_backward")


@define("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(op: Signature) -> Rule:
    scores = _classes(op.inputs[0])
    target = _rows(op.inputs[0], op.inputs[1])
    if op.args["reduction"] == MEAN or len(scores) == 1:
        return op.replicated()
    inputs = op.present(self=scores, target=target, weight=["class"])
    if op.args["reduction"] == NONE:
        # With no reduction, the total weight is zero on every rank.
        return op.rule((inputs, [target, []]), reduce="sum", linear=[[0]], located=["class"])
    return op.rule((inputs, [[], []]), reduce="sum", located=["class"])


@define("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(op: Signature) -> Rule:
    # One rule serves every reduction, since the mean divides by the operand `total_weight`.
    scores = _classes(op.inputs[1])
    target = _rows(op.inputs[1], op.inputs[2])
    if len(scores) == 1:
        return op.replicated()
    grad = target if op.args["reduction"] == NONE else [None] * len(op.inputs[0])
    total = [None] * len(op.inputs[-1])
    inputs = op.present(
        grad_output=grad, self=scores, target=target, weight=["class"], total_weight=total
    )
    return op.rule((inputs, [scores]), linear=[[0]], located=["class"])


@local("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def own_classes(shard: Shard) -> Values | None:
    """Computes the loss for this rank's classes, and ignores the targets of other classes."""
    if not shard.is_split("class"):
        return None
    b = shard.builder
    operands = list(shard.operands)
    at = 2 if shard.op.name.endswith("backward") else 1
    target = operands[at]
    found, foreign = shard.locate("class", target)
    is_ignored = b.aten("eq", target, other=shard.op.arg("ignore_index"), dtype="i1")
    is_skipped = b.aten("logical_or", foreign, is_ignored)
    operands[at] = b.masked_fill(found, is_skipped, _NO_CLASS)
    return shard.run(*operands, ignore_index=_NO_CLASS)


@define("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss")
@define("binary_cross_entropy", "binary_cross_entropy_with_logits")
def pointwise_loss(op: Signature) -> Rule:
    reduction = op.args.get("reduction", MEAN)
    dims = dims_of(max(op.inputs, key=len))
    if reduction == MEAN:
        return op.replicated()
    inputs = [broadcast_to(shape, dims) for shape in op.inputs]
    return op.rule((inputs, [dims if reduction == NONE else []]), reduce="sum", broadcast=True)


@define(
    "mse_loss_backward",
    "smooth_l1_loss_backward",
    "huber_loss_backward",
    "soft_margin_loss_backward",
)
@define("binary_cross_entropy_backward")
def pointwise_loss_backward(op: Signature) -> Rule:
    dims = dims_of(op.outputs[0])
    inputs = [broadcast_to(shape, dims) for shape in op.inputs]
    # The kernel of a mean divides by the size that it sees, so it must see the whole.
    counted = dims if op.args.get("reduction", MEAN) == MEAN else []
    return op.rule((inputs, [dims]), whole=counted, linear=[[0]], broadcast=True)


@define(*_MARGINS)
def margin_loss(op: Signature) -> Rule:
    if len(op.inputs[0]) != 2:
        return op.replicated()
    target = ["row", None][: len(op.inputs[1])]
    inputs = op.present(self=["row", None], target=target, weight=[None])
    loss = ["row"] if op.args.get("reduction", MEAN) == NONE else []
    return op.rule((inputs, [loss, ["row", None]][: len(op.outputs)]), reduce="sum")


@define(*_MARGINS_BACKWARD)
def margin_loss_backward(op: Signature) -> Rule:
    if len(op.inputs[1]) != 2:
        return op.replicated()
    grad, _, target, *others = (["row", None][: len(shape)] for shape in op.inputs)
    # The others are `is_target`, which is a matrix, or the vector of the classes' weights.
    extra = [labels if len(labels) == 2 else [None] for labels in others]
    return op.rule(([grad, ["row", None], target, *extra], [["row", None]]), linear=[[0]])


@local(*_MARGINS, *_MARGINS_BACKWARD)
def share_of_the_mean(shard: Shard) -> Values | None:
    """Rescales a mean loss, which the kernel divides by this rank's batch size only."""
    if shard.op.arg("reduction", MEAN) != MEAN:
        return None
    first, *others = shard.run()
    share = shard.size("row") / shard.global_size("row")
    return [shard.builder.aten("mul", first, other=share), *others]


def _classes(scores: Shape) -> list[Label]:
    """Returns the labels of the scores, whose classes are dim 1, or dim 0 if there is no batch."""
    return dims_of(scores, {min(1, len(scores) - 1): "class"})


def _rows(scores: Shape, target: Shape) -> list[Label]:
    """Returns the labels of the targets, which are those of the scores without the classes."""
    return [label for label in _classes(scores) if label != "class"][: len(target)]
