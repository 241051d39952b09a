"""The steps of one fixed program, such as an exported or a hand-written one."""

from collections.abc import Mapping
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.comm.world import World
from shardir.dialects.convention import convention_of
from shardir.runtime.signature import Binding, Results, describe
from shardir.session.local.batch import LocalBatch
from shardir.session.request import Choice
from shardir.session.session import Session
from shardir.session.starting import compile_and_start
from shardir.session.steps.steps import Steps
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError


class ProgramSteps(Steps):
    """Runs the session's first program, and refuses any call that it does not fit."""

    def __init__(
        self,
        module: ModuleOp,
        world: World,
        weights: Mapping[str, torch.Tensor] | None,
        optimizer: torch.optim.Optimizer | None = None,
        backend: str = "eager",
    ) -> None:
        """Compiles `module` in place, and starts its state. Collective."""
        super().__init__(Session(compile_and_start(module, world, weights, optimizer, backend)))
        self._executable = self.session.first
        self._signature = self._executable.signature

    def _choose(self, batch: Any, rows: LocalBatch | None, mode: Mode) -> Choice[Results]:
        def run() -> Results:
            leaves = self._leaves(batch, mode)
            return self._execute(self._executable, leaves, self._binding(leaves), rows, mode)

        return Choice(dict, run)

    def _leaves(self, batch: Any, mode: Mode) -> list[Any]:
        """Returns the program's arguments, or raises if it cannot run this call."""
        if mode.evaluate and (mode.fn or convention_of(self._executable.module).training):
            raise self._misfit("evaluate needs the model in eval mode")
        leaves = self._signature.leaves(batch)
        if leaves is None or not self._signature.fits(leaves):
            raise self._misfit(f"the batch is {describe(batch)}")
        return leaves

    def _binding(self, leaves: list[Any]) -> Binding:
        binding = self._signature.bind(leaves)
        symbols = self._signature.symbols if self._signature.needs_model else ()
        if any(binding.symbols[symbol.name] != symbol.example for symbol in symbols):
            raise ShardirError(
                "this program came from parallelize, which checks some of its guards in Python; "
                "for a program that takes other sizes on its own, use export(..., dynamic=...)"
            )
        return binding

    def _misfit(self, problem: str) -> ShardirError:
        return ShardirError(
            f"{problem}, but a program has one mode and one shape, and this one takes "
            f"{self._signature}; use parallelize, which keeps the model, or export another "
            "program, with dynamic= for sizes that vary"
        )
