"""Renders a report for the terminal."""

from collections.abc import Sequence

from shardir.report.facts import Facts, phase_of_span
from shardir.report.formatting import Table

_WIDTH = 100
"""The characters that a whole step takes in the picture of a schedule."""


def render_text(facts: Facts) -> str:
    summary = [f"{name + ':':<23}{_printable(value)}" for name, value in facts.summary.items()]
    budget = [facts.budget] if facts.budget.rows else []
    tables = (facts.tensors, facts.collectives, facts.replicated, facts.memory, *budget, facts.time)
    sections = [summary, *([table.title, *render_table(table)] for table in tables)]
    if len(facts.ranks) > 1 and facts.spans:
        weights = ", W weight gradients" if facts.splits_backward else ""
        sections.append([f"Schedule (F forward, B backward{weights})", *_schedule(facts)])
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def render_table(table: Table) -> list[str]:
    """Returns a table's lines, without its title."""
    if not table.rows:
        return ["  none"]
    columns = [
        _padded([_printable(name), *map(_printable, cells)], to_right=name in table.numeric)
        for name, *cells in zip(table.header, *table.rows, strict=True)
        if any(cells)
    ]
    return ["  " + "  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def _padded(cells: Sequence[str], to_right: bool) -> list[str]:
    width = max(map(len, cells))
    return [cell.rjust(width) if to_right else cell.ljust(width) for cell in cells]


def _printable(text: str) -> str:
    """Escapes control characters, since a name in a program must not drive the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _schedule(facts: Facts) -> list[str]:
    """Draws a line for each stage, in which a call is a run such as `Ffff`, and idle time dots."""
    lanes = [["."] * _WIDTH for _ in facts.ranks]
    for span in facts.spans:
        start = round(span.start / facts.seconds * _WIDTH)
        end = round(span.end / facts.seconds * _WIDTH)
        letter = phase_of_span(span)[0]
        lanes[span.rank][start:end] = (letter * (end - start)).capitalize()
    names = _padded(facts.ranks, to_right=False)
    return [f"  {name}  {''.join(lane)}" for name, lane in zip(names, lanes, strict=True)]
