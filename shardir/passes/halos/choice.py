"""Decides whether an op that would gather a split dim passes halos instead, and replaces it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.halo import HaloBase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES, is_float, tensor_of
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.halos.builder import HaloBuilder, Splits
from shardir.passes.halos.geometry import KINDS, Role, Sliding
from shardir.passes.halos.shifts import SHIFTS, emit_shift, shift_of
from shardir.passes.halos.windows import WindowedOp
from shardir.passes.resharding import traffic

MAY_PASS_HALOS = frozenset({*SHIFTS, *KINDS})
"""The names of the ops for which `halo_form` may find something."""


class HaloForm(NamedTuple):
    """A way to run an op with some dims still split."""

    splits: Splits
    emit: Callable[[HaloBuilder], list[SSAValue]]
    shares_work: bool
    """Whether a gather would have every rank compute it all, which in a model outweighs any bytes."""


def halo_form(
    op: AtenOp, layouts: Sequence[Layout], by_rule: Assignment, *, in_model: bool
) -> HaloForm | None:
    """Returns how to keep the dims split that `by_rule` would gather, if the op has such a form.

    `layouts` are the operands'.
    """
    tensors = [tensor_of(value) for value in (*op.operands, *op.results)]
    is_plain = len({tensor.dtype for tensor in tensors}) == 1 or op.name in KINDS
    if not is_plain or REPLICATED.is_on(op) or any(0 in tensor.shape for tensor in tensors):
        return None
    pairs = list(zip(layouts, by_rule.operands, strict=True))
    if op.name in KINDS:
        return _by_windows(op, pairs) if is_float(tensors[0].dtype) else None
    shift = shift_of(op)
    if shift is None or any(layout.partial for layout in layouts):
        return None
    splits = _gathered(pairs[: len(shift.sources)], shift.lines)
    # A halo along any other dim of the op would gather that one, whatever its rule allows.
    others = [layout.dims[dim] for layout in layouts for dim in shift.lines if dim not in splits]
    if not splits or any(map(algebra.axes_of, others)):
        return None
    if in_model and not _suits_a_model(op, splits):
        return None
    return HaloForm(splits, lambda b: emit_shift(b, op, shift), shares_work=False)


def bytes_sent_by(
    b: HaloBuilder, results: Sequence[SSAValue], targets: Sequence[Layout | None]
) -> int:
    """Returns what a busy rank sends in the builder's halos, and to bring `results` to `targets`."""
    sent = 0
    for op in b.emitted:
        if isinstance(op, HaloBase):
            needs = zip(op.operands, op.operand_layouts(), strict=True)
            sent += op.sent_bytes + sum(_moving(b, value, layout) for value, layout in needs)
    return sent + sum(
        _moving(b, value, layout) for value, layout in zip(results, targets, strict=True) if layout
    )


def discard(ops: Sequence[Operation]) -> None:
    """Erases a replacement that has not been put to use."""
    for op in reversed(ops):
        erase(op)


def _moving(b: HaloBuilder, value: SSAValue, target: Layout) -> int:
    return traffic(b.layout_of(value), target) * ITEM_SIZES[tensor_of(value).dtype]


def _by_windows(op: AtenOp, pairs: Sequence[tuple[Layout, Layout]]) -> HaloForm | None:
    sliding = Sliding(op, KINDS[op.name])
    activations = [
        pair for pair, role in zip(pairs, sliding.roles, strict=False) if role is not Role.WEIGHT
    ]
    splits = _gathered(activations, sliding.dims)
    found = {
        dim: sliding.cut(dim, math.prod(axis.size for axis in axes)) for dim, axes in splits.items()
    }
    cuts = {dim: cut for dim, cut in found.items() if cut}
    if not cuts:
        return None
    return HaloForm(
        {dim: splits[dim] for dim in cuts},
        lambda b: WindowedOp(b, sliding, cuts).emit(),
        shares_work=True,
    )


def _gathered(pairs: Iterable[tuple[Layout, Layout]], dims: Iterable[int]) -> Splits:
    """Returns those of `dims` that some operand has in blocks, and would not have under the rule.

    `pairs` has each operand's layout, with the one that the rule needs.
    """
    splits: dict[int, algebra.Axes] = {}
    for layout, needed in pairs:
        for dim in dims:
            axes = algebra.axes_of(layout.dims[dim])
            taken = {axis for own in splits.values() for axis in own}
            is_in_blocks = len(layout.dims[dim]) == 1 and not any(a.is_microbatch for a in axes)
            is_lost = needed.dims[dim] != layout.dims[dim]
            if axes and is_in_blocks and is_lost and taken.isdisjoint(axes):
                splits.setdefault(dim, axes)
    return splits


def _suits_a_model(op: AtenOp, splits: Splits) -> bool:
    """Returns whether a shift in a model is one of positions.

    Cuts of the batch or of fused features are followed by ops that a gather serves better, and
    labels and masks are too small to be worth a message of their own.
    """
    if op.name == "aten.roll":
        return True
    shape, dtype, _ = tensor_of(op.results[0])
    return is_float(dtype) and not any(
        axis.has_role(AxisRole.DATA) or (axis.has_role(AxisRole.TENSOR) and dim == len(shape) - 1)
        for dim, axes in splits.items()
        for axis in axes
    )
