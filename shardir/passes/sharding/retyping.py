"""Changing the layout in which an op computes a result, without its users noticing."""

from xdsl.ir import SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, with_layout


def compute_in(result: SSAValue, layout: Layout) -> SSAValue:
    """Gives `result` a new layout. Returns the reshard to the old one, which its users now read."""
    expected = layout_of(result)
    uses = list(result.uses)
    set_type(result, with_layout(result, layout))
    restored = Builder.after(result).reshard(result, expected)
    for use in uses:
        use.operation.operands[use.index] = restored
    return restored


def detach_layout(result: SSAValue) -> None:
    """Moves the layout that a result is written with, if any, to a reshard after its op."""
    if layout := tensor_of(result).layout:
        set_type(result, with_layout(result, None))
        reshard_for_users(result, layout)


def reshard_for_users(value: SSAValue, layout: Layout) -> None:
    """Makes all users of `value` read it in `layout`."""
    reshard = Builder.after(value).insert(ReshardOp.of(value, layout))
    value.replace_uses_with_if(reshard.result, lambda use: use.operation is not reshard)
