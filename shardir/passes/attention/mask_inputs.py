"""Keeps whole the inputs that masks are made from, which `cp` would split only to gather again."""

from collections.abc import Iterable

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Masks, attentions_in
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.types import (
    is_float,
    is_tensor,
    layout_of,
    set_type,
    tensor_of,
    with_layout,
)
from shardir.dialects.module import refresh_signature


def keep_mask_inputs_whole(function: FuncOp) -> None:
    """Gives every rank all positions of inputs such as `attention_mask`, so that it makes its masks
    on its own.

    The activations get their split from the inputs. So tokens that an embedding reads stay split,
    and so does everything if nothing else would.
    """
    masks = (mask for op in attentions_in(function) for mask in Masks.of(op).operands)
    embeddings = (op for op in function.body.block.ops if op.name == "aten.embedding")
    wanted = _integers_behind(masks) - _integers_behind(op.operands[1] for op in embeddings)
    # A tensor with more dims is a mask of all scores, which is too large to keep whole.
    wanted = {value for value in wanted if len(tensor_of(value).shape) <= 2}
    split = [arg for arg in function.args if is_tensor(arg) and _is_split_by_position(arg)]
    if wanted.issuperset(split):
        return
    for arg in (arg for arg in split if arg in wanted):
        layout = layout_of(arg)
        dims = (
            algebra.whole(algebra.size_of(dim)) if _is_positions(dim) else dim
            for dim in layout.dims
        )
        set_type(arg, with_layout(arg, layout.with_dims(dims)))
    refresh_signature(function)


def _integers_behind(values: Iterable[SSAValue]) -> set[SSAValue]:
    """Returns the integers and booleans among `values`, and all such that they are made from."""
    found: set[SSAValue] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found and not is_float(tensor_of(value).dtype):
            found.add(value)
            pending += value.owner.tensors if isinstance(value.owner, AtenOp) else ()
    return found


def _is_split_by_position(arg: SSAValue) -> bool:
    layout = tensor_of(arg).layout
    return layout is not None and any(map(_is_positions, layout.dims))


def _is_positions(dim: Dim) -> bool:
    axes = algebra.axes_of(dim)
    return bool(axes) and all(axis.has_role(AxisRole.CONTEXT) for axis in axes)
