"""Renders a report as one web page, which has no scripts and loads nothing."""

from collections.abc import Sequence
from html import escape

from shardir.report.facts import Facts
from shardir.report.formatting import Table
from shardir.report.pictures import layout_picture, memory_picture, schedule_picture

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>shardir report</title>
<style>
:root { color-scheme: light dark;
        --ink: #1c2128; --faint: #59636e; --rule: #d8dde3; --paper: #fff; --card: #f4f6f8 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ed; --faint: #9aa4af; --rule: #363d46; --paper: #14181d; --card: #1e242b }
}
body { font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
       max-width: 1520px; margin: 0 auto; padding: 16px 24px 48px }
h2 { margin: 36px 0 4px; font-size: 18px }
p { color: var(--faint); margin: 4px 0 10px }
dl { display: flex; flex-wrap: wrap; gap: 12px }
dl div { background: var(--card); border-radius: 6px; padding: 10px 14px; flex: 1 1 220px }
dt { color: var(--faint); font-size: 12px }
dd { margin: 0; font-size: 15px; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px }
th { color: var(--faint); font-weight: 600; text-align: left }
th, td { padding: 4px 16px 4px 0; border-bottom: 1px solid var(--rule) }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.code { font: 12px ui-monospace, monospace; white-space: nowrap }
svg { display: block }
svg rect { stroke: var(--paper); stroke-width: .5 }
svg line { stroke: var(--rule) }
svg text { fill: var(--faint); font-size: 11px }
svg text.on { fill: #fff; pointer-events: none }
.legend span { margin-right: 16px; display: inline-block }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px }
</style>
<h1>shardir report</h1>
"""
_CODE = frozenset(
    {"name", "type", "layout", "optimizer state", "op", "axis", "change", "module", "source"}
)
"""The columns that are set in a typewriter font."""


def render_page(facts: Facts) -> str:
    cards = "".join(
        f"<div><dt>{name}</dt><dd>{escape(value)}</dd></div>"
        for name, value in facts.summary.items()
    )
    schedule = schedule_picture(facts) if facts.spans else ""
    sections = (
        _section(facts.memory, "On the fullest rank, over one step.", memory_picture(facts)),
        _section(facts.budget) if facts.budget.rows else "",
        _section(
            facts.time, "The numbers in the boxes are microbatches." if schedule else "", schedule
        ),
        _section(
            facts.tensors,
            "A color is one shard; point at it to see its ranks. Gray is replicated.",
            pictures=list(map(layout_picture, facts.layouts)),
        ),
        _section(
            facts.collectives,
            "The slowest first. Counts, sent bytes and time are one rank's, over a step.",
        ),
        _section(facts.replicated),
    )
    return f"{_HEAD}<dl>{cards}</dl>\n{''.join(sections)}</html>\n"


def _section(table: Table, note: str = "", chart: str = "", pictures: Sequence[str] = ()) -> str:
    """Renders a table under its title, a note and a chart. `pictures` has one for each row."""
    if not table.rows:
        return f"<h2>{table.title}</h2><p>None.</p>\n"
    shown = [i for i in range(len(table.header)) if any(row[i] for row in table.rows)]
    head = "<th></th>" if pictures else ""
    for column in shown:
        name = table.header[column]
        head += f'<th class="{"number" if name in table.numeric else ""}">{name}</th>'
    lines = [f"<tr>{head}</tr>"]
    for index, row in enumerate(table.rows):
        picture = f"<td>{pictures[index]}</td>" if pictures else ""
        cells = "".join(_cell(table, column, row[column]) for column in shown)
        lines.append(f"<tr>{picture}{cells}</tr>\n")
    body = f'<div class="scroll"><table>{"".join(lines)}</table></div>'
    return f"<h2>{table.title}</h2><p>{note}</p>{chart}{body}\n"


def _cell(table: Table, column: int, text: str) -> str:
    name = table.header[column]
    kind = ""
    if name in table.numeric:
        kind = "number"
    elif name in _CODE:
        kind = "code"
    return f'<td class="{kind}">{escape(text)}</td>'
