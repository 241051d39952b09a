"""Moves attention's tensors to the layouts in which it runs, and back."""

from xdsl.ir import SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.dims import axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.ring import ResizeOp, in_blocks, padded_length
from shardir.dialects.dist.types import is_float, layout_of, tensor_of, tensor_type


class Copies:
    """The resharded copies of the attention ops' tensors in one function.

    It remembers each copy, so the backward reads what the forward has moved, and only that stays
    alive.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[SSAValue, Layout], SSAValue] = {}

    def get(self, b: Builder, value: SSAValue, layout: Layout) -> SSAValue:
        """Returns `value` in `layout`, in which one dim may have gained or lost its padding."""
        if (value, layout) not in self._known:
            copy = _moved(b, value, layout)
            self._known[value, layout] = copy
            self._known[copy, layout_of(value)] = value
        return self._known[value, layout]


def _moved(b: Builder, value: SSAValue, target: Layout) -> SSAValue:
    """Emits the reshard to `target`. Padding is added or removed while the dim is in blocks."""
    source = layout_of(value)
    # A mask can go back to its form before a reshard. An activation's would cost too much to keep.
    is_mask = not is_float(tensor_of(value).dtype)
    maker = value.owner
    if is_mask and isinstance(maker, ReshardOp) and layout_of(maker.operands[0]) == target:
        return maker.operands[0]
    dim = next((dim for dim, size in enumerate(source.shape) if size != target.shape[dim]), None)
    if dim is None:
        return b.reshard(value, target)
    (axis,) = axes_of(source.dims[dim])
    if target.shape[dim] == padded_length(source.shape[dim], axis.size):
        padded = _resized(b, value, dim, in_blocks(source, dim, target.shape[dim]))
        return b.reshard(padded, target)
    still_padded = b.reshard(value, in_blocks(target, dim, source.shape[dim]))
    return _resized(b, still_padded, dim, target)


def _resized(b: Builder, value: SSAValue, dim: int, layout: Layout) -> SSAValue:
    type_ = tensor_type(layout.shape, tensor_of(value).dtype, layout)
    return b.insert(ResizeOp.build([value], [type_], dim=dim)).results[0]
