"""A report for the terminal."""

from collections.abc import Sequence

from shardir.report.facts import Facts, Table

_WIDTH = 100


def render_text(facts: Facts) -> str:
    summary = [f"{name + ':':<23}{_printable(value)}" for name, value in facts.summary.items()]
    tables = (
        facts.tensors,
        facts.collectives,
        facts.replicated,
        facts.memory,
        *[facts.budget] * bool(facts.budget.rows),
        facts.time,
    )
    sections = [summary, *([table.title, *render_table(table)] for table in tables)]
    if len(facts.ranks) > 1 and facts.spans:
        sections.append(["Schedule (F forward, B backward)", *_schedule(facts)])
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def render_table(table: Table) -> list[str]:
    if not table.rows:
        return ["  none"]
    columns = [column for column in zip(table.header, *table.rows, strict=True) if any(column[1:])]
    padded = [_padded(list(map(_printable, column)), column[0] in table.numeric) for column in columns]
    return ["  " + "  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]


def _padded(cells: Sequence[str], to_right: bool) -> list[str]:
    width = max(map(len, cells))
    return [cell.rjust(width) if to_right else cell.ljust(width) for cell in cells]


def _printable(text: str) -> str:
    """A name in a program must not drive the reader's terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _schedule(facts: Facts) -> list[str]:
    lanes = [["."] * _WIDTH for _ in facts.ranks]
    for span in facts.spans:
        start, end = (round(time / facts.seconds * _WIDTH) for time in (span.start, span.end))
        letter = "B" if span.function.endswith("backward") else "F"
        lanes[span.rank][start:end] = (letter + letter.lower() * (end - start))[: end - start]
    return [f"  {name}  {''.join(lane)}" for name, lane in zip(_padded(facts.ranks, False), lanes, strict=True)]
