"""Draws the report's pictures, as inline SVG."""

import itertools
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import grid
from shardir.dialects.dist.schedule import TaskPhase
from shardir.passes.cost.heap import KINDS, Usage
from shardir.report.facts import Facts, phase_of_span
from shardir.report.formatting import format_bytes, format_seconds

COLORS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#aa3377", "#ee9944", "#44aa99")
_WHOLE = "#b4bac2"
_MAX_STRIPES = 32
_PHASE_COLORS = {
    TaskPhase.FORWARD: COLORS[0],
    TaskPhase.BACKWARD: COLORS[2],
    TaskPhase.WEIGHTS: COLORS[5],
}
_MEMORY_INTERVALS = 450

# A chart's width and its margins, in pixels.
_WIDTH = 1000
_LEFT = 72
_RIGHT = 28


class _Stripe(NamedTuple):
    """A stretch of a dim, as shares of its length, that the ranks at one place hold."""

    start: float
    size: float
    shard: int
    place: str


def layout_picture(layout: Layout) -> str:
    """Draws two of a tensor's dims, with one color for each shard."""
    rows, columns = _shown_dims(layout)
    width = _extent(columns, 24, 96)
    height = _extent(rows, 8, 40)
    across = _stripes(columns)
    shards_across = max(stripe.shard for stripe in across) + 1
    cells = []
    for row, column in itertools.product(_stripes(rows), across):
        place = ", ".join(filter(None, (row.place, column.place)))
        shard = row.shard * shards_across + column.shard
        color = COLORS[(shard + shard // len(COLORS)) % len(COLORS)] if place else _WHOLE
        box = column.start * width, row.start * height, column.size * width, row.size * height
        cells.append(_rect(*box, color, place or "every rank"))
    return _svg(96, height, cells, f"the layout {layout}", "layout")


def memory_picture(facts: Facts) -> str:
    """Draws the fullest rank's memory over the step, with the kinds stacked on each other."""
    samples = _thinned(facts)
    peak = max((sum(usage) for _, usage in samples), default=0)
    if not peak or not facts.seconds:
        return ""
    ticks = _ticks(peak, covering=True)
    height = 240

    def y(size: float) -> float:
        return 10 + height * (1 - size / ticks[-1])

    parts = []
    for tick in ticks:
        parts.append(_line(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)))
        parts.append(_text(_LEFT - 8, y(tick) + 4, format_bytes(tick), "end"))
    kinds = [kind for kind in range(len(KINDS)) if any(usage[kind] for _, usage in samples)]
    # Each area reaches down to the axis, so the top one is drawn first and the others cover it.
    for kind in reversed(kinds):
        tops = ((y(sum(usage[: kind + 1])), _x(time, facts)) for time, usage in samples)
        steps = "".join(f"V{top:.1f}H{x:.1f}" for top, x in tops)
        outline = f"M{_LEFT} {y(0)}{steps}V{y(0)}Z"
        parts.append(
            f'<path d="{outline}" fill="{COLORS[kind]}"><title>{KINDS[kind]}</title></path>'
        )
    picture = _svg(_WIDTH, height + 36, [*parts, *_time_axis(facts, y(0))], "memory over the step")
    return picture + _legend([(KINDS[kind], COLORS[kind]) for kind in kinds])


def schedule_picture(facts: Facts) -> str:
    """Draws a lane for each stage, with a box for each call."""
    lane = 30
    parts = [
        _text(_LEFT - 8, index * lane + 19, name, "end") for index, name in enumerate(facts.ranks)
    ]
    for span in facts.spans:
        left = _x(span.start, facts)
        right = _x(span.end, facts)
        top = span.rank * lane
        label = str(span.microbatch)
        title = f"{span.function}, microbatch {label}: {format_seconds(span.end - span.start)}"
        color = _PHASE_COLORS[phase_of_span(span)]
        parts.append(_rect(left, top + 2, right - left, lane - 4, color, title))
        label_fits = right - left > 8 * len(label) + 2
        if label_fits:
            parts.append(_text((left + right) / 2, top + 19, label, "middle", "on"))
    bottom = lane * len(facts.ranks)
    axis = _time_axis(facts, bottom)
    picture = _svg(_WIDTH, bottom + 26, [*axis, *parts], "the schedule of the microbatches")
    phases = [phase for phase in TaskPhase if phase != TaskPhase.WEIGHTS or facts.splits_backward]
    return picture + _legend([(phase, _PHASE_COLORS[phase]) for phase in phases])


def _shown_dims(layout: Layout) -> list[Dim]:
    """Returns the two dims to draw, split ones if there are any. A missing one has size 1."""
    dims = layout.at_examples.dims
    split_first = sorted(range(len(dims)), key=lambda index: not algebra.axes_of(dims[index]))
    chosen = [dims[index] for index in sorted(split_first[:2])]
    return [algebra.whole(1)] * (2 - len(chosen)) + chosen


def _extent(dim: Dim, least: int, most: int) -> float:
    """Returns a dim's length in pixels, which grows with its size. A split dim gets the most."""
    if algebra.axes_of(dim):
        return most
    return min(most, least + 6 * math.log2(algebra.size_of(dim) or 1))


def _stripes(dim: Dim) -> list[_Stripe]:
    """Returns the stretches of a dim that the ranks hold, shard by shard."""
    axes = algebra.axes_of(dim)
    if _count_runs(dim) > _MAX_STRIPES:
        # They would be too fine to see, so these stripes are only a sign.
        many = f"many shards over {algebra.format_axes(axes)}"
        width = 1 / _MAX_STRIPES
        return [_Stripe(i * width, width, i % len(COLORS), many) for i in range(_MAX_STRIPES)]
    size = algebra.size_of(dim) or 1
    stripes = []
    for shard, coords in enumerate(grid(axes)):
        place = ", ".join(f"{name} = {index}" for name, index in coords.items())
        for run in algebra.runs(dim, coords):
            stripes.append(_Stripe(run.start / size, len(run) / size, shard, place))
    return stripes or [_Stripe(0, 1, 0, "")]


def _count_runs(dim: Dim) -> int:
    """Returns about how many consecutive stretches of a dim all ranks hold together."""
    last_split = max((index for index, factor in enumerate(dim) if factor.axes), default=0)
    count = math.prod(axis.size for axis in algebra.axes_of(dim))
    # Each index of a factor before the last split one starts a new run.
    for size, axes in dim[:last_split]:
        count *= math.ceil(size / math.prod(axis.size for axis in axes))
    return count


def _thinned(facts: Facts) -> list[tuple[float, Usage]]:
    """Reduces the memory over time to the highest sample in each of a few hundred intervals."""

    def interval_of(sample: tuple[float, Usage]) -> int:
        return int(sample[0] / (facts.seconds or 1) * _MEMORY_INTERVALS)

    groups = [list(group) for _, group in itertools.groupby(facts.usage, key=interval_of)]
    return [(group[-1][0], max((usage for _, usage in group), key=sum)) for group in groups]


def _ticks(top: float, covering: bool = False) -> list[float]:
    """Returns a few round numbers from 0 up to `top`, or with `covering`, to at least `top`."""
    unit = 10 ** math.floor(math.log10(top / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 6)
    last = math.ceil(top / step) if covering else math.floor(top / step)
    return [index * step for index in range(last + 1)]


def _x(time: float, facts: Facts) -> float:
    return _LEFT + (_WIDTH - _LEFT - _RIGHT) * time / facts.seconds


def _time_axis(facts: Facts, y: float) -> Iterator[str]:
    yield _line(_LEFT, y, _WIDTH - _RIGHT, y)
    for time in _ticks(facts.seconds):
        x = _x(time, facts)
        yield _line(x, y, x, y + 5)
        yield _text(x, y + 19, format_seconds(time) if time else "0", "middle")


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    keys = "".join(
        f'<span><i style="background:{color}"></i>{name}</span>' for name, color in entries
    )
    return f'<p class="legend">{keys}</p>'


def _svg(width: float, height: float, parts: Sequence[str], label: str, kind: str = "chart") -> str:
    size = f'viewBox="0 0 {width:.0f} {height:.0f}"'
    if kind == "layout":  # a chart has no width, so that it fills the page's
        size += f' width="{width:.0f}"'
    content = "".join(parts)
    return f'<svg class="{kind}" {size} role="img" aria-label="{escape(label)}">{content}</svg>'


def _rect(x: float, y: float, width: float, height: float, color: str, title: str) -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {box} fill="{color}"><title>{escape(title)}</title></rect>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} class="{kind}">{escape(text)}</text>'
