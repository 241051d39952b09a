"""Changing the layout in which an op computes a result, without its users noticing."""

from xdsl.ir import SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import layout_of, set_type, with_layout


def compute_in(result: SSAValue, layout: Layout) -> SSAValue:
    """Gives `result` a new layout. Returns the reshard to the old one, which its users now read."""
    expected = layout_of(result)
    uses = list(result.uses)
    set_type(result, with_layout(result, layout))
    restored = Builder.after(result).reshard(result, expected)
    for use in uses:
        use.operation.operands[use.index] = restored
    return restored
