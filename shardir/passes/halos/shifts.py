"""Slices, concatenations, padding, rolls and flips, each as the line that its result is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.aten.slices import slice_bounds
from shardir.dialects.dist.halo import HaloOp
from shardir.dialects.dist.halo_moves import FILL, Run
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import wrap_dim
from shardir.dialects.sizes import Size, always_at_most, is_static
from shardir.passes.halos.builder import HaloBuilder


class Shift(NamedTuple):
    """An op that only moves elements, as a line for each dim along which it does."""

    sources: Sequence[SSAValue]
    lines: dict[int, list[Run]]
    """With several sources there is one line."""
    fill: float = 0
    sums: bool = False
    """Whether the op is the gradient of those lines, whose runs then refer to its result."""


def shift_of(op: AtenOp) -> Shift | None:
    """Describes an op that is a shift, if it is one at all sizes of its symbols."""
    describe = SHIFTS.get(op.name)
    return describe(op) if describe else None


def emit_shift(b: HaloBuilder, op: AtenOp, shift: Shift) -> list[SSAValue]:
    """Emits a halo for each line, and returns the result of the last."""
    sources = shift.sources
    for dim, runs in shift.lines.items():
        length = _shape(op.results[0])[dim]
        if runs == [Run(0, 0, length)] and _shape(sources[0])[dim] == length:
            continue
        if shift.sums:
            sources = [b.halo_sum(sources[0], dim, runs, length)]
        else:
            sources, runs = _through_slices(sources, runs, dim)
            fill = {"fill": shift.fill} if shift.fill else {}
            sources = [b.halo(sources, dim, runs, length, **fill)]
    return list(sources)


def padded(size: Size, before: Size, after: Size, mode: str) -> list[Run]:
    """Returns the line of a tensor that is padded with a "constant", "reflection" or "replication"."""
    whole = Run(0, 0, size)
    match mode:
        case "reflection":
            runs = [Run(0, before, before, -1), whole, Run(0, size - 2, after, -1)]
        case "replication":
            runs = [Run(0, 0, before, 0), whole, Run(0, size - 1, after, 0)]
        case _:
            runs = [Run(FILL, 0, before, 0), whole]  # the fill goes on after a line's end
    return [run for run in runs if run.length != 0]


def _through_slices(
    sources: Sequence[SSAValue], runs: Sequence[Run], dim: int
) -> tuple[list[SSAValue], list[Run]]:
    """Makes runs read what a slice has read, so that the slice's rows need not move twice."""
    positions: dict[SSAValue, int] = {}
    direct: list[Run] = []
    for run in runs:
        if run.source != FILL:
            source, offset = _sliced_from(sources[run.source], dim)
            position = positions.setdefault(source, len(positions))
            run = run._replace(source=position, start=run.start + offset)
        direct.append(run)
    return list(positions), direct


def _sliced_from(value: SSAValue, dim: int) -> tuple[SSAValue, Size]:
    """Returns the tensor of which `value` is a slice by a halo, and where. Else it is its own."""
    op = value.owner
    if isinstance(op, HaloOp) and op.arg("dim") == dim and op.arg("stride") is None:
        first = op.runs[0]
        if first.source != FILL and first.step == 1 and first.length == _shape(value)[dim]:
            return op.operands[first.source], first.start
    return value, 0


def _sliced_run(op: AtenOp, outer: SSAValue, inner: SSAValue) -> Run | None:
    """Returns the indices of `outer` that its slice `inner` has, if they surely lie within it."""
    dim = op.signature.dim()
    size = _shape(outer)[dim]
    start, _ = slice_bounds(op.signature, size)
    run = Run(0, start, _shape(inner)[dim], op.arg("step", 1))
    last = start + (run.length - 1) * run.step
    lies_within = always_at_most(0, start) and always_at_most(last + 1, size)
    return run if lies_within and isinstance(run.step, int) else None


def _slice(op: AtenOp) -> Shift | None:
    run = _sliced_run(op, op.operands[0], op.results[0])
    return Shift(op.operands, {op.signature.dim(): [run]}) if run else None


def _slice_backward(op: AtenOp) -> Shift | None:
    run = _sliced_run(op, op.results[0], op.operands[0])
    return Shift(op.operands, {op.signature.dim(): [run]}, sums=True) if run else None


def _slice_scatter(op: AtenOp) -> Shift | None:
    outer, inner = op.operands
    run = _sliced_run(op, outer, inner)
    if run is None or run.step != 1:
        return None
    dim = op.signature.dim()
    stop = run.start + run.length
    runs = [Run(0, 0, run.start), Run(1, 0, run.length), Run(0, stop, _shape(outer)[dim] - stop)]
    return Shift(op.operands, {dim: [run for run in runs if run.length != 0]})


def _cat(op: AtenOp) -> Shift:
    dim = op.signature.dim()
    runs = [Run(index, 0, _shape(value)[dim]) for index, value in enumerate(op.operands)]
    return Shift(op.operands, {dim: runs})


def _flip(op: AtenOp) -> Shift | None:
    shape = _shape(op.operands[0])
    dims = sorted(op.signature.dims("dims")) if op.arg("dims") else []
    return Shift(op.operands, {dim: [Run(0, shape[dim] - 1, shape[dim], -1)] for dim in dims})


def _roll(op: AtenOp) -> Shift | None:
    shape = _shape(op.operands[0])
    dims = [wrap_dim(dim, len(shape)) for dim in op.arg("dims", ())]
    if len(set(dims)) != len(op.arg("shifts")) or not is_static(op.arg("shifts")):
        return None
    lines: dict[int, list[Run]] = {}
    for dim, by in zip(dims, op.arg("shifts"), strict=True):
        size = shape[dim]
        if not isinstance(size, int) and not always_at_most(abs(by), size):
            return None
        first = -by % size if isinstance(size, int) else size - by if by > 0 else -by
        lines[dim] = [Run(0, first, size - first), Run(0, 0, first)]
    return Shift(op.operands, lines)


def _constant_pad(op: AtenOp) -> Shift | None:
    shape = _shape(op.operands[0])
    fill = op.arg("value", 0)
    lines: dict[int, list[Run]] = {}
    for dim, (before, after) in _amounts(op.arg("pad"), len(shape)).items():
        if (before, after) == (0, 0):
            continue
        if not is_static((before, after, fill)):
            return None
        kept = shape[dim] + min(before, 0) + min(after, 0)  # a negative amount cuts
        if not always_at_most(1, kept):
            return None
        lines[dim] = [Run(FILL, 0, before, 0)] * (before > 0) + [Run(0, max(-before, 0), kept)]
    return Shift(op.operands, lines, fill)


def _edge_pad(op: AtenOp) -> Shift | None:
    """Describes reflection and replication padding, and their gradients."""
    padding = op.arg("padding")
    if not is_static(padding) or min(padding) < 0:
        return None
    sums = op.name.endswith("_backward")
    shape = _shape(op.results[0] if sums else op.operands[0])
    mode = op.name.removeprefix("aten.").partition("_")[0]
    amounts = _amounts(padding, len(shape)).items()
    lines = {dim: padded(shape[dim], before, after, mode) for dim, (before, after) in amounts}
    return Shift(op.operands[:1], lines, sums=sums)


def _amounts(padding: Sequence[Size], rank: int) -> dict[int, tuple[Size, Size]]:
    """Returns the amounts before and after each padded dim. Torch lists the last dim's first."""
    pairs = enumerate(zip(padding[::2], padding[1::2], strict=True))
    return {rank - 1 - index: pair for index, pair in pairs}


def _shape(value: SSAValue) -> Shape:
    return tensor_of(value).shape


SHIFTS: dict[str, Callable[[AtenOp], Shift | None]] = {
    "aten.slice": _slice,
    "aten.slice_backward": _slice_backward,
    "aten.slice_scatter": _slice_scatter,
    "aten.cat": _cat,
    "aten.flip": _flip,
    "aten.roll": _roll,
    "aten.constant_pad_nd": _constant_pad,
    **{
        f"aten.{mode}_pad{count}d{suffix}": _edge_pad
        for mode in ("reflection", "replication")
        for count in (1, 2, 3)
        for suffix in ("", "_backward")
    },
}
