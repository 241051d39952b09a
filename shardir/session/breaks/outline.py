"""Remembers how each module of a distributed model last ran, for its report."""

import weakref

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.passes.cost import estimate
from shardir.report.calls import CallsReport, ModuleRun
from shardir.session.siblings import first_sibling
from shardir.support.errors import ShardirError


class Outline:
    """For each module that has been called as a whole: its program, or why it had none."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._programs = weakref.WeakKeyDictionary[torch.nn.Module, ModuleOp]()
        self._reasons = weakref.WeakKeyDictionary[torch.nn.Module, ShardirError]()

    def note_program(self, module: torch.nn.Module, program: ModuleOp) -> None:
        self._programs[module] = program

    def note_python(self, module: torch.nn.Module, reason: ShardirError) -> None:
        self._reasons[module] = reason

    def report(self) -> CallsReport:
        """Returns the report. A module that has run in both ways has a row for each."""
        runs: list[ModuleRun] = []
        programs: dict[ModuleOp, int] = {}
        for name, module in self._model.named_modules():
            if reason := self._reasons.get(module):
                runs.append(ModuleRun(name, None, reason.where))
            if module in self._programs:
                first = first_sibling(self._programs[module])
                runs.append(ModuleRun(name, programs.setdefault(first, len(programs)), None))
        if not runs:
            raise ShardirError(
                "the model has no report yet, since it is compiled at its first call"
            )
        return CallsReport.of(runs, list(map(estimate, programs)))
