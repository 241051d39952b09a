"""The report: what a program does and what it is predicted to cost, for people to read.

`facts` gathers its contents from `summary`, `tables` and `collectives`. `text` renders them for a
terminal, and `page` as HTML with `pictures`.
"""

from __future__ import annotations

import os

from shardir.passes.cost import Estimate
from shardir.report.facts import Facts, gather
from shardir.report.page import render_page
from shardir.report.text import render_text
from shardir.support.files import write_atomically


class Report(str):
    """The report's text, which can also give itself as a web page."""

    _facts: Facts

    @classmethod
    def of(cls, estimate: Estimate, skipped: str | None = None) -> Report:
        """`skipped` says how much work a step's batches have skipped."""
        facts = gather(estimate, skipped)
        report = cls(render_text(facts))
        report._facts = facts
        return report

    def html(self) -> str:
        """Returns one page with pictures, which has no scripts and loads nothing."""
        return render_page(self._facts)

    def for_file(self, path: str | os.PathLike[str]) -> str:
        """Returns what `save` would write to `path`."""
        is_page = os.fspath(path).lower().endswith((".html", ".htm"))
        return self.html() if is_page else str(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report: as HTML if the name ends in `.html`, and else as text."""
        write_atomically(path, self.for_file(path))

    def __repr__(self) -> str:
        return str(self)
