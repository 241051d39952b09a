"""Checking a plan against eager PyTorch, in the simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.exported import as_module
from shardir.frontend.options import takes_options
from shardir.frontend.tracing.trace import Loss
from shardir.ir.program import Program
from shardir.session.automatic.takeover import leaving_models_alone
from shardir.support.errors import ShardirError
from shardir.testing.blame import blame_added_passes
from shardir.testing.deviations import RTOL, Deviation, deviation, magnitude
from shardir.testing.programs import check_passes, prepared_for_model, refuse_keywords
from shardir.testing.trial import ParityTrial, Setup

MAX_EXTRA_ROUNDING = 30
"""How many times eager PyTorch's own error in fp32 an output may have.

It is generous, since each of the two errors is only one sample of the noise.
"""


@dataclass(frozen=True)
class Checked:
    """What a check that passed has compared."""

    steps: int
    values: int
    closest_call: float
    """The largest difference that was seen, as a fraction of its tolerance."""
    needed_fp64: bool = False
    """Whether the values were compared in fp64, since the model amplifies fp32's rounding."""
    reference: str = "eager PyTorch"

    def __str__(self) -> str:
        reason = " in fp64, since this model amplifies fp32's rounding" if self.needed_fp64 else ""
        steps = "one step" if self.steps == 1 else f"{self.steps} steps"
        return (
            f"{self.values} values over {steps} match {self.reference}{reason}; "
            f"the largest difference is {self.closest_call:.0%} of its tolerance"
        )


@takes_options
@leaving_models_alone()
def check(
    model: torch.nn.Module | ExportedProgram | Program,
    batch: Any = None,
    mesh: Mesh | Program | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    steps: int = 2,
    rtol: float = RTOL,
    atol: float = 1e-6,
    backend: str = "eager",
    device: object = None,
    timeout: object = None,
    **options: Any,
) -> Checked:
    """Simulates `parallelize` with the same arguments, beside eager PyTorch on the CPU.

    Raises a `ShardirError` that names the first value that differs, with its source line. It works
    on copies, in at least fp32 and with `rng="exact"`, so that neither rounding nor dropout can
    hide a fault or fake one. A mismatch is confirmed in fp64. It takes `device` and `timeout` only
    so that `parallelize`'s keywords can be passed on.

    If `passes` cause the mismatch, the error names the first that does. A `Program` in place of the
    mesh is compared with the model. One in place of the model is compiled, and after each pass
    compared with itself for one step, on `batch` or on random inputs. The default `rtol` then grows to what
    its narrowest floats need.
    """
    if isinstance(model, Program):
        refuse_keywords({"mesh": mesh, "optimizer": optimizer, "loss": loss} | options)
        if backend != "eager":
            raise ShardirError(
                "to check a back end, give the model too: check(model, batch, program)"
            )
        given_rtol = None if rtol is RTOL else rtol
        found = check_passes(model, batch, options.get("passes"), given_rtol, atol)
        return Checked(
            1, len(found), _closest_call(found), reference="the program before its passes"
        )
    model = as_module(model)
    if not isinstance(model, torch.nn.Module) or type(steps) is not int or steps < 1:
        raise ShardirError(
            "expected check(torch.nn.Module, batch, shardir.Mesh), with at least one step"
        )
    if isinstance(mesh, Program):
        program = prepared_for_model(mesh, optimizer, options)
        options |= {"loss": loss}
        setup = Setup(model, batch, program.mesh, optimizer, options, backend, steps, rtol, atol)
        trial = ParityTrial(setup._replace(program=program), torch.float32)
        if trial.mismatch is not None:
            raise trial.error()
        return Checked(steps, len(trial.deviations), _closest_call(trial.deviations))
    if not isinstance(mesh, Mesh):
        raise ShardirError(f"the mesh must be a shardir.Mesh, such as Mesh(dp=2), not {mesh!r}")
    options |= {"precision": None, "master_grad": False, "rng": "exact", "loss": loss}
    setup = Setup(model, batch, mesh, optimizer, options, backend, steps, rtol, atol)
    trial = ParityTrial(setup, torch.float32)
    needed_fp64 = trial.mismatch is not None
    if needed_fp64:
        blame_added_passes(trial)  # first, since a pass may leave a program in fp64 alone
        trial = _retried_in_fp64(trial)
    return Checked(steps, len(trial.deviations), _closest_call(trial.deviations), needed_fp64)


def _closest_call(deviations: Sequence[Deviation]) -> float:
    return max((found.ratio for found in deviations), default=0.0)


def _retried_in_fp64(narrow: ParityTrial) -> ParityTrial:
    """Returns a trial in fp64 that passed where `narrow` did not, or raises.

    A fault remains in fp64, and rounding that a model amplifies does not.
    """
    try:
        wide = ParityTrial(narrow.setup, torch.float64)
    except (RuntimeError, TypeError, ShardirError) as refusal:
        error = narrow.error()
        error.add_note(
            f"That may be rounding, but the model does not run in fp64 to tell: {refusal}"
        )
        raise error from None
    if wide.mismatch is not None:
        raise wide.error()
    if _is_unstable(narrow, wide):
        raise narrow.error()
    return wide


def _is_unstable(narrow: ParityTrial, wide: ParityTrial) -> bool:
    """Returns whether the step overflows in fp32, or loses far more digits than eager PyTorch.

    Only its outputs are held to that. Where rounding flips one ReLU, the gradients jump.
    """
    setup = narrow.setup
    for (name, actual, expected), exact in zip(narrow.outputs, wide.outputs, strict=False):
        if not expected.is_floating_point():
            continue
        eager_error = magnitude(expected - exact.expected) if expected.numel() else 0.0
        atol = setup.atol + MAX_EXTRA_ROUNDING * eager_error
        if deviation(name, actual, expected, setup.rtol, atol).is_too_large:
            return True
    return any(math.isinf(found.ratio) for found in narrow.deviations)
