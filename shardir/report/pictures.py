"""The report's pictures, as inline SVG."""

import itertools
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import grid
from shardir.passes.cost.heap import KINDS, Usage
from shardir.report.facts import Facts
from shardir.report.formatting import format_bytes, format_seconds

COLORS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#aa3377", "#ee9944", "#44aa99")
_WHOLE = "#b4bac2"
_MAX_BANDS = 32
_WIDTH, _LEFT, _RIGHT = 1000, 72, 28


class _Band(NamedTuple):
    """A stretch of a dim, as shares of its length, that the ranks at one place hold."""

    start: float
    size: float
    shard: int
    place: str


def layout_picture(layout: Layout) -> str:
    """Two of the tensor's dims, the split ones first, with one color for each shard."""
    dims = layout.at_examples.dims
    by_interest = sorted(range(len(dims)), key=lambda i: not algebra.axes_of(dims[i]))
    rows, columns = [algebra.whole(1), algebra.whole(1), *(dims[i] for i in sorted(by_interest[:2]))][-2:]
    width, height = _extent(columns, 24, 96), _extent(rows, 8, 40)
    across, down, cells = _bands(columns), _bands(rows), []
    for row, column in itertools.product(down, across):
        place = ", ".join(filter(None, (row.place, column.place)))
        shard = row.shard * (max(band.shard for band in across) + 1) + column.shard
        color = COLORS[(shard + shard // len(COLORS)) % len(COLORS)] if place else _WHOLE
        box = column.start * width, row.start * height, column.size * width, row.size * height
        cells.append(_rect(*box, color, place or "every rank"))
    return _svg(96, height, cells, f"the layout {layout}", "layout")


def memory_picture(facts: Facts) -> str:
    samples, height = _thinned(facts), 240
    peak = max((sum(usage) for _, usage in samples), default=0)
    if not peak or not facts.seconds:
        return ""
    ticks = _ticks(peak, covering=True)

    def y(size: float) -> float:
        return 10 + height * (1 - size / ticks[-1])

    parts = [
        _line(_LEFT, y(t), _WIDTH - _RIGHT, y(t)) + _text(_LEFT - 8, y(t) + 4, format_bytes(t), "end") for t in ticks
    ]
    times = [0.0, *(_x(time, facts) for time, _ in samples)]
    for kind in reversed([kind for kind in range(len(KINDS)) if any(usage[kind] for _, usage in samples)]):
        steps = "".join(f"V{y(sum(u[: kind + 1])):.1f}H{x:.1f}" for (_, u), x in zip(samples, times[1:], strict=True))
        parts.append(
            f'<path d="M{_LEFT} {y(0)}{steps}V{y(0)}Z" fill="{COLORS[kind]}"><title>{KINDS[kind]}</title></path>'
        )
    return _svg(_WIDTH, height + 36, [*parts, *_time_axis(facts, y(0))], "memory over the step") + _legend(
        [(kind, COLORS[i]) for i, kind in enumerate(KINDS) if any(usage[i] for _, usage in samples)]
    )


def schedule_picture(facts: Facts) -> str:
    lane, parts = 30, []
    for index, name in enumerate(facts.ranks):
        parts.append(_text(_LEFT - 8, index * lane + 19, name, "end"))
    for rank, function, microbatch, start, end in facts.spans:
        left, right = _x(start, facts), _x(end, facts)
        color = COLORS[2] if function.endswith("backward") else COLORS[0]
        title = f"{function}, microbatch {microbatch}: {format_seconds(end - start)}"
        parts.append(_rect(left, rank * lane + 2, right - left, lane - 4, color, title))
        if right - left > 8 * len(str(microbatch)) + 2:
            parts.append(_text((left + right) / 2, rank * lane + 19, str(microbatch), "middle", "on"))
    bottom = lane * len(facts.ranks)
    picture = _svg(_WIDTH, bottom + 26, [*_time_axis(facts, bottom), *parts], "the schedule of the microbatches")
    return picture + _legend([("forward", COLORS[0]), ("backward", COLORS[2])])


def _extent(dim: Dim, least: int, most: int) -> float:
    return most if algebra.axes_of(dim) else min(most, least + 6 * math.log2(algebra.size_of(dim) or 1))


def _bands(dim: Dim) -> list[_Band]:
    axes, size = algebra.axes_of(dim), algebra.size_of(dim) or 1
    if math.prod(axis.size for axis in axes) * math.prod(f.size for f in _outer(dim)) > _MAX_BANDS:
        many = f"many shards over {algebra.format_axes(axes)}"  # too fine to see, so the stripes are only a sign
        return [_Band(i / _MAX_BANDS, 1 / _MAX_BANDS, i % len(COLORS), many) for i in range(_MAX_BANDS)]
    return [
        _Band(run.start / size, len(run) / size, shard, ", ".join(f"{name} = {i}" for name, i in coords.items()))
        for shard, coords in enumerate(grid(axes))
        for run in algebra.runs(dim, coords)
    ] or [_Band(0, 1, 0, "")]


def _outer(dim: Dim) -> Dim:
    """The factors before the last split one: each of their indices starts a new run."""
    last = max((i for i, factor in enumerate(dim) if factor.axes), default=0)
    return tuple(f._replace(size=-(-f.size // math.prod(a.size for a in f.axes))) for f in dim[:last])


def _thinned(facts: Facts) -> list[tuple[float, Usage]]:
    """Memory over time, reduced to the highest sample in each of a few hundred intervals."""
    stretches = itertools.groupby(facts.usage, key=lambda sample: int(sample[0] / (facts.seconds or 1) * 450))
    groups = [list(group) for _, group in stretches]
    return [(group[-1][0], max((usage for _, usage in group), key=sum)) for group in groups]


def _ticks(top: float, covering: bool = False) -> list[float]:
    unit = 10 ** math.floor(math.log10(top / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 6)
    return [i * step for i in range((math.ceil if covering else math.floor)(top / step) + 1)]


def _x(time: float, facts: Facts) -> float:
    return _LEFT + (_WIDTH - _LEFT - _RIGHT) * time / facts.seconds


def _time_axis(facts: Facts, y: float) -> Iterator[str]:
    yield _line(_LEFT, y, _WIDTH - _RIGHT, y)
    for time in _ticks(facts.seconds):
        x = _x(time, facts)
        yield _line(x, y, x, y + 5) + _text(x, y + 19, format_seconds(time) if time else "0", "middle")


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    keys = "".join(f'<span><i style="background:{color}"></i>{name}</span>' for name, color in entries)
    return f'<p class="legend">{keys}</p>'


def _svg(width: float, height: float, parts: Sequence[str], label: str, kind: str = "chart") -> str:
    size = f'viewBox="0 0 {width:.0f} {height:.0f}"' + (f' width="{width:.0f}"' if kind == "layout" else "")
    return f'<svg class="{kind}" {size} role="img" aria-label="{escape(label)}">{"".join(parts)}</svg>'


def _rect(x: float, y: float, width: float, height: float, color: str, title: str) -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {box} fill="{color}"><title>{escape(title)}</title></rect>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{kind}">{escape(text)}</text>'
