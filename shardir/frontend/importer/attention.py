"""Imports attention as one op for all devices, and folds dropout and repeated heads into it."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS, Masks
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.types import Tensor, set_type, tensor_of, tensor_type
from shardir.frontend.importer.core import CoreBuilder, producer, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite


@rewrite("shardir.attention shardir.attention_backward")
@rewrite("_scaled_dot_product_flash_attention_for_cpu")
@rewrite("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(b: CoreBuilder, args: Args, *outs: Tensor) -> Sequence[SSAValue]:
    """Imports every form of attention: shardir's from a trace, and the CPU's from a file."""
    operands = [value for value in args.values() if isinstance(value, SSAValue)]
    scale = shape_of(args["query"])[-1] ** -0.5 if args["scale"] is None else args["scale"]
    attributes = {"is_causal": args["is_causal"], "scale": scale}
    if args.get("dropout_mask") is not None:
        attributes["dropout_p"] = args["dropout_p"]
        if args["attn_mask"] is None:
            attributes["attn_mask"] = None  # so that the dropout mask is not taken for it
    if args.get("backends"):
        attributes["backends"] = args["backends"]
    name = "attention_backward" if "out" in args else "attention"
    return b.op(name, operands, [tensor_type(*out) for out in outs], **attributes)


def fold_dropout(block: Block) -> None:
    """Removes the dropout masks of attention, so that its kernels draw their own.

    A mask stays if it must be the one that eager PyTorch draws, or if another op reads it.
    """
    draws = [op for op in block.ops if isinstance(op, AtenOp) and op.name == "aten.bernoulli"]
    for draw in draws:
        mask = draw.results[0]
        users = [use.operation for use in mask.uses]
        if users and not REPLICATED.get(draw) and all(_drops_by(user, mask) for user in users):
            for user in users:
                user.operands = user.operands[:-1]
                SITE.set(user, SITE.get(draw, 0))  # the forward and the backward then draw alike
            erase(draw)


def _drops_by(op: Operation, mask: SSAValue) -> bool:
    """Whether `op` is an attention with `mask` as its dropout mask."""
    if not isinstance(op, AtenOp) or op.name not in REQUIRED_OPERANDS:
        return False
    return Masks.of(op).dropout_mask is mask


def fold_repeated_heads(block: Block) -> None:
    """Gives attention its keys and values from before the model repeated their heads.

    The op takes grouped heads as they are. The repeats are left unused.
    """
    for op in block.ops:
        if op.name in REQUIRED_OPERANDS:
            _fold_repeats_into(op)


def _fold_repeats_into(attention: Operation) -> None:
    is_backward = attention.name == "aten.attention_backward"
    key_at = 2 if is_backward else 1  # the backward's first operand is the output's gradient
    keys, values = map(_before_repeat, attention.operands[key_at : key_at + 2])
    if keys is None or values is None or shape_of(keys)[1] != shape_of(values)[1]:
        return
    gradients = []
    if is_backward:
        gradients = [(attention.results[1], keys), (attention.results[2], values)]
    if any(grad.uses and not _sum_of_repeats(grad, source) for grad, source in gradients):
        return
    attention.operands[key_at] = keys
    attention.operands[key_at + 1] = values
    for grad, source in gradients:
        _absorb_sum(grad, source)


def _before_repeat(value: SSAValue) -> SSAValue | None:
    """Returns `x` if `value` is `x` with each head repeated, and else None.

    The pattern is `x[:, :, None].expand(batch, groups, repeats, length, width).flatten(1, 2)`.
    """
    flatten = producer(value, "view")
    expand = flatten and producer(flatten.operands[0], "expand")
    if not expand or len(shape_of(expand.results[0])) != 5:
        return None
    batch, heads, *rest = shape_of(value)
    unsqueezed = expand.operands[0]
    expanded = shape_of(expand.results[0])
    groups = expanded[1]
    source = unsqueezed
    while view := producer(source, "view"):
        source = view.operands[0]
        if shape_of(source) == (batch, groups, *rest):
            is_repeated = expanded == (batch, groups, heads // groups, *rest)
            has_new_dim = shape_of(unsqueezed) == (batch, groups, 1, *rest)
            return source if is_repeated and has_new_dim else None
    return None


def _sum_of_repeats(gradient: SSAValue, source: SSAValue) -> tuple[AtenOp, AtenOp] | None:
    """Returns the view and the sum that add up a gradient over the repeats of `source`'s heads.

    Returns None if anything else is done with the gradient.
    """
    view = gradient.get_user_of_unique_use()
    if not isinstance(view, AtenOp) or view.name != "aten.view":
        return None
    total = view.results[0].get_user_of_unique_use()
    if not isinstance(total, AtenOp) or total.name != "aten.sum" or total.arg("dim") != (2,):
        return None
    unflattened = shape_of(view.results[0])
    without_repeats = (*unflattened[:2], *unflattened[3:])
    return (view, total) if without_repeats == shape_of(source) else None


def _absorb_sum(gradient: SSAValue, source: SSAValue) -> None:
    """Gives a gradient the shape of `source`, and erases the sum that the kernel now does."""
    if found := _sum_of_repeats(gradient, source):
        view, total = found
        set_type(view.results[0], total.results[0].type)
        erase(total, view.results)
    set_type(gradient, tensor_type(shape_of(source), tensor_of(gradient).dtype))
