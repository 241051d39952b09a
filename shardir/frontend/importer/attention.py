"""Attention as one device-neutral op, with its dropout and repeated KV heads folded into it."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS, Masks
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.types import Tensor, set_type, tensor_of, tensor_type
from shardir.frontend.importer.core import Core, producer, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite


@rewrite("shardir.attention shardir.attention_backward")
@rewrite("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(b: Core, args: Args, *outs: Tensor) -> Sequence[SSAValue]:
    """Imports every form of attention: the first two come from a trace, and the others from torch-mlir's files."""
    operands = [value for value in args.values() if isinstance(value, SSAValue)]
    scale = shape_of(args["query"])[-1] ** -0.5 if args["scale"] is None else args["scale"]
    attributes = {"is_causal": args["is_causal"], "scale": scale}
    if args.get("dropout_mask") is not None:
        attributes["dropout_p"] = args["dropout_p"]
        if args["attn_mask"] is None:
            attributes["attn_mask"] = None
    if args.get("backends"):
        attributes["backends"] = args["backends"]
    name = "attention_backward" if "out" in args else "attention"
    return b.op(name, operands, [tensor_type(*out) for out in outs], **attributes)


def fold_dropout(block: Block) -> None:
    """Leaves each dropout mask to the attention kernels, unless it must be eager PyTorch's or another op reads it."""
    for draw in [op for op in block.ops if isinstance(op, AtenOp) and op.name == "aten.bernoulli"]:
        mask = draw.results[0]
        users = [use.operation for use in mask.uses]
        if users and not REPLICATED.get(draw) and all(_drops_by(user, mask) for user in users):
            for user in users:
                user.operands = user.operands[:-1]
                SITE.set(user, SITE.get(draw, 0))
            erase(draw)


def _drops_by(op: Operation, mask: SSAValue) -> bool:
    return isinstance(op, AtenOp) and op.name in REQUIRED_OPERANDS and Masks.of(op).dropout_mask is mask


def fold_repeated_heads(block: Block) -> None:
    """Gives attention the keys and values from before their heads were repeated. The repeats are left unused."""
    for op in block.ops:
        if op.name in REQUIRED_OPERANDS:
            at = 1 if op.name == "aten.attention" else 2
            keys, values = map(_before_repeat, op.operands[at : at + 2])
            if keys is None or values is None or shape_of(keys)[1] != shape_of(values)[1]:
                continue
            gradients = list(zip(op.results[1:3], (keys, values), strict=True)) if at == 2 else []
            if all(not gradient.uses or _sum_of_repeats(gradient, source) for gradient, source in gradients):
                op.operands[at], op.operands[at + 1] = keys, values
                for gradient, source in gradients:
                    _take_summed(gradient, source)


def _before_repeat(value: SSAValue) -> SSAValue | None:
    """`x`, if `value` is `x[:, :, None].expand(batch, groups, repeats, length, width).flatten(1, 2)`."""
    if not (view := producer(value, "view")) or not (expand := producer(view.operands[0], "expand")):
        return None
    batch, heads, *rest = shape_of(value)
    source, spread = expand.operands[0], shape_of(expand.results[0])
    while earlier := producer(source, "view"):
        source = earlier.operands[0]
        if len(spread) == 5 and shape_of(source) == (batch, spread[1], *rest):
            wanted = (batch, spread[1], heads // spread[1], *rest), (batch, spread[1], 1, *rest)
            return source if (spread, shape_of(expand.operands[0])) == wanted else None
    return None


def _sum_of_repeats(gradient: SSAValue, source: SSAValue) -> tuple[AtenOp, AtenOp] | None:
    """The view and the sum over repeats, if they are all that is done with a gradient."""
    view = gradient.get_user_of_unique_use()
    total = view.results[0].get_user_of_unique_use() if view and view.name == "aten.view" else None
    if not isinstance(view, AtenOp) or not isinstance(total, AtenOp) or total.name != "aten.sum":
        return None
    spread = shape_of(view.results[0])
    return (view, total) if total.arg("dim") == (2,) and (*spread[:2], *spread[3:]) == shape_of(source) else None


def _take_summed(gradient: SSAValue, source: SSAValue) -> None:
    if found := _sum_of_repeats(gradient, source):
        view, total = found
        set_type(view.results[0], total.results[0].type)
        erase(total, view.results)
    set_type(gradient, tensor_type(shape_of(source), tensor_of(gradient).dtype))
