"""Running a program after each pass, to find the first pass that changes its result."""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.calls import yield_of
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.module import entry_of, steps_of, values_of
from shardir.dialects.settings import options_of
from shardir.interop.dtypes import DTYPES
from shardir.passes.remarks import remark
from shardir.passes.snapshot import Snapshot
from shardir.passes.spec import name_of
from shardir.support.errors import ShardirError
from shardir.testing.deviations import RTOL, Deviation, compare_updates, deviation
from shardir.testing.program_runs import Outcome, is_laid_out, needs_its_mesh, run_once
from shardir.testing.samples import sample_batch, sample_weights

_ROUNDINGS = 8
"""In a program with floats narrower than fp32, how many of their steps a value may be off."""


class EachPassCheck:
    """Compares a program's result after each pass with its result at the start.

    Until it has all its layouts, a program runs on one device. From then on it is finished with the
    fewest passes, and runs on its mesh in the simulator.
    """

    def __init__(
        self, module: ModuleOp, batch: Any = None, rtol: float | None = None, atol: float = 1e-6
    ) -> None:
        """Runs `module` as it is now, on `batch` or else on random inputs."""
        _require_repeatable(module)
        self.deviations: list[Deviation] = []
        """All that has been compared."""
        self._rtol = _rtol_for(module) if rtol is None else rtol
        self._atol = atol
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self._batch = sample_batch(module) if batch is None else batch
            weights = sample_weights(module)
        self._expected = run_once(module, self._batch, weights, on_mesh=needs_its_mesh(module))
        self._weights = weights | dict(self._expected.start)
        self._last = Snapshot(module)
        if not all(result.isfinite().all() for result in self._expected.results.values()):
            remark(module, "the result has infinite or NaN elements, in which no change can show")

    def after(self, pass_: ModulePass, module: ModuleOp, seconds: float) -> None:
        """Raises if the pass has changed the result."""
        earlier = self._last
        self._last = Snapshot(module)
        if self._last.is_same_as(earlier):
            return
        name = name_of(pass_)
        if is_localized(module):
            remark(
                module, f"the result after {name} is not checked, since one rank cannot run alone"
            )
            return
        on_mesh = is_laid_out(module) or needs_its_mesh(module)
        try:
            actual = run_once(module, self._batch, self._weights, on_mesh=on_mesh)
        except ShardirError as error:
            message = f"the program does not run after the pass {name}: {error.message}"
            raise ShardirError(message, error.where) from None
        self._compare(actual, f"the pass {name} changes the result")

    def _compare(self, actual: Outcome, blame: str) -> None:
        expected = self._expected
        tolerances = self._rtol, self._atol
        names = [*actual.results, *actual.end]
        if lost := [name for name in (*expected.results, *expected.end) if name not in names]:
            raise ShardirError(f"{blame}: {lost[0]} is gone")
        found = [
            deviation(name, actual.results[name], result, *tolerances)
            for name, result in expected.results.items()
        ]
        found += compare_updates(actual.end, expected.end, expected.start, *tolerances)
        self.deviations += found
        if wrong := next((each for each in found if each.is_too_large), None):
            raise ShardirError(f"{blame}: {wrong.name} is {wrong.detail}")


def require_exact_draws(module: ModuleOp) -> None:
    """Raises if a step draws random numbers that depend on its layouts."""
    ops = (op for step in steps_of(module) for op in step.body.block.ops)
    if options_of(module).rng != "exact" and any(
        isinstance(op, AtenOp) and op.is_random for op in ops
    ):
        raise ShardirError(
            "the program cannot be checked, since its random numbers depend on its layouts; "
            'export it with rng="exact"'
        )


def _require_repeatable(module: ModuleOp) -> None:
    if is_localized(module):
        raise ShardirError("one rank's program cannot be checked, since it cannot run alone")
    if yield_of(entry_of(module)):
        raise ShardirError("a program with a dist.yield cannot be checked, since it needs its loop")
    require_exact_draws(module)


def _rtol_for(module: ModuleOp) -> float:
    """Returns a tolerance for the narrowest floats that the program computes in."""
    dtypes = {tensor_of(value).dtype for step in steps_of(module) for value in values_of(step)}
    spacings = [torch.finfo(DTYPES[dtype]).eps for dtype in dtypes if is_float(dtype)]
    return max(RTOL, _ROUNDINGS * max(spacings, default=0.0))
