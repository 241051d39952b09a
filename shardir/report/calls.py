"""The report on a distributed model: which modules are compiled, and then each program's report."""

from __future__ import annotations

from collections.abc import Sequence
from os.path import basename
from typing import NamedTuple

from shardir.passes.cost import Estimate
from shardir.report import Report
from shardir.report.formatting import Table, fold, format_bytes, format_seconds
from shardir.report.text import render_table


class ModuleRun(NamedTuple):
    """How the calls of one module have run."""

    module: str
    program: int | None
    """The position of its program among the report's, or None if it ran as Python."""
    cause: str | None
    """The line that kept it from being traced."""


class CallsReport(str):
    """The report's text. Modules that share a program share a row."""

    programs: list[Report]
    """The report of each program, in the order of their numbers."""

    @classmethod
    def of(cls, runs: Sequence[ModuleRun], estimates: Sequence[Estimate]) -> CallsReport:
        table = _modules_table(runs, estimates)
        programs = list(map(Report.of, estimates))
        sections = (f"Program {number}\n\n{each}" for number, each in enumerate(programs, 1))
        report = cls("\n".join([table.title, *render_table(table), "", *sections]))
        report.programs = programs
        return report

    def __repr__(self) -> str:
        return str(self)


def _modules_table(runs: Sequence[ModuleRun], estimates: Sequence[Estimate]) -> Table:
    rows = []
    for name, alike in fold(runs, lambda run: run.module, lambda run: run[1:]):
        _, program, cause = alike[0]
        if program is None:
            cells = ["Python", "", "", basename(cause or "")]
        else:
            cost = estimates[program]
            figures = format_seconds(cost.seconds), format_bytes(cost.peak_bytes)
            cells = [f"program {program + 1}", *figures, ""]
        rows.append([name or "(the model)", *cells])
    header = ("module", "runs as", "time", "peak memory", "cannot be traced at")
    return Table("Modules", header, rows, frozenset({"time", "peak memory"}))
