"""Errors and remarks as a compiler prints them, and checking them against `// expected-error`
comments.
"""

import logging
import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardir.passes import remarks

_EXPECTATION = re.compile(
    r"//\s*expected-(error|remark)(-re)?\s*(?:@([+-]\d{1,9}|above|below))?\s*\{\{(.*)\}\}"
)


class Diagnostic(NamedTuple):
    """An error or a remark, with its position if it has one."""

    kind: str
    message: str
    where: str | None
    details: tuple[str, ...] = ()
    """What is printed below it, such as a traceback."""

    def place_in(self, name: str) -> tuple[int, int] | None:
        """The line and the column, if the position lies in the file `name`."""
        match = re.fullmatch(re.escape(name) + r":(\d+):(\d+)", self.where or "")
        return (int(match[1]), int(match[2])) if match else None


class SourceFile(NamedTuple):
    """An input file, or one part of a split one."""

    name: str
    text: str
    first_line: int = 1

    def render(self, diagnostic: Diagnostic) -> str:
        return "\n".join([self._with_source(diagnostic), *diagnostic.details])

    def _with_source(self, diagnostic: Diagnostic) -> str:
        head = (
            f"{diagnostic.where or f'{self.name}:{self.first_line}:1'}: {diagnostic.kind}: "
            f"{diagnostic.message}"
        )
        if diagnostic.kind != "error" or (place := diagnostic.place_in(self.name)) is None:
            return head
        index = place[0] - self.first_line
        column = place[1]
        line = "".join(self.text.split("\n", index + 1)[index : index + 1])
        start = max(column - 120, 0)
        shown = "".join(c if c.isprintable() else " " for c in line[start : start + 200])
        return f"{head}\n{shown}\n{'^':>{column - start}}" if shown.strip() else head

    def mismatches(self, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
        """An error for each diagnostic that no comment expects, and for each comment that none
        meets.
        """
        pending = self._expectations()
        problems = []
        for found in diagnostics:
            place = found.place_in(self.name)
            if met := next(
                (e for e in pending if e.admits(found, place[0] if place else None)), None
            ):
                pending.remove(met)
            else:
                message = f"unexpected {found.kind}: {found.message}"
                problems.append(found._replace(kind="error", message=message))
        for kind, text, _, line in pending:
            problems.append(
                Diagnostic(
                    "error", f"expected {kind} {text!r} was not produced", f"{self.name}:{line}:1"
                )
            )
        return problems

    def _expectations(self) -> list["_Expectation"]:
        lines = self.text.split("\n")
        found = []
        for index, line in enumerate(lines):
            if match := _EXPECTATION.search(line):
                target = _target(lines, index, match[3] or "+0")
                found.append(
                    _Expectation(match[1], match[4], bool(match[2]), self.first_line + target)
                )
        return found


class _Expectation(NamedTuple):
    kind: str
    text: str
    is_pattern: bool
    line: int

    def admits(self, found: Diagnostic, line: int | None) -> bool:
        parts = re.split(r"\{\{(.*?)\}\}", self.text) if self.is_pattern else [self.text]
        pattern = "".join(part if i % 2 else re.escape(part) for i, part in enumerate(parts))
        return (
            found.kind == self.kind
            and line in (None, self.line)
            and bool(re.search(pattern, found.message))
        )


def _target(lines: Sequence[str], index: int, offset: str) -> int:
    if offset[0] in "+-":
        return index + int(offset)
    others = range(index + 1, len(lines)) if offset == "below" else range(index - 1, -1, -1)
    return next((i for i in others if not _EXPECTATION.search(lines[i])), index)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Diagnostic] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.found.append(
            Diagnostic(
                "remark", vars(record).get("text", record.getMessage()), vars(record).get("where")
            )
        )


@contextmanager
def collected_remarks() -> Generator[list[Diagnostic]]:
    collector = _Collector()
    propagated = remarks.logger.propagate
    remarks.logger.addHandler(collector)
    remarks.logger.propagate = False
    try:
        yield collector.found
    finally:
        remarks.logger.removeHandler(collector)
        remarks.logger.propagate = propagated
