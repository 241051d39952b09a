"""Finds the first wrong value inside a step, once `check` has seen a wrong result.

A probe is a value of the program that is made one of its results, so that it can be compared.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult

from shardir.api.step import Step
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.convention import convention_of, set_convention
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, error_at, origin_of
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import refresh_signature, return_of, steps_of
from shardir.dialects.pending import set_pending_passes
from shardir.dialects.settings import options_of, set_options, update_options
from shardir.frontend.tracing.sources import position
from shardir.ir.program import Program
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.session.steps.program_steps import ProgramSteps
from shardir.support.errors import ShardirError
from shardir.testing.deviations import Deviation, deviation
from shardir.testing.program_runs import on_one_device

Line = tuple[str, int]
"""A source file's name, without its folder, and a line's number."""

_LENIENCY = 5
"""How many times the check's `rtol` a value inside the step may be off, before it is blamed."""
_ATOL = 1e-6


def locate(
    program: Program,
    weights: Mapping[str, torch.Tensor],
    batch: Any,
    eager_forward: Callable[[], object],
    rtol: float,
) -> ShardirError | None:
    """Returns an error at the source line of the first wrong value, or None if it finds none.

    Each value on the mesh is compared with the same one on one device, which shows a fault of the
    sharding. Those are then compared with the eager forward pass, which shows one of the trace.
    """
    seed = torch.get_rng_state()

    def values_on(module: ModuleOp) -> Sequence[torch.Tensor]:
        torch.set_rng_state(seed)
        world = Simulator(Program(module).mesh)
        values = Step(ProgramSteps(module.clone(), world, weights))(batch)
        return values if isinstance(values, tuple) else [values]

    module = program.module.clone()
    probes = _expose(module)
    try:
        sharded = values_on(module)
        dense = values_on(on_one_device(module))
    except ShardirError:
        return None
    for probe, actual, expected in zip(probes, sharded, dense, strict=True):
        found = deviation("", actual, expected, _LENIENCY * rtol, _ATOL)
        if found.is_too_large:
            return _blame(probe, found)
    torch.set_rng_state(seed)
    return _first_untraced(probes, dense, eager_forward, _LENIENCY * rtol)


def _expose(module: ModuleOp) -> list[OpResult]:
    """Lays the program out by its plan, and has it return every value that it uses, replicated.

    Returns those values, in the order of the new results.
    """
    update_options(module, microbatches=1)
    PassManager(PIPELINE.only("imported", "canonicalize", "plan", "propagate")).run(module)
    set_pending_passes(module, ())  # the later ones would not find the program that they expect
    (function,) = steps_of(module)
    end = return_of(function)
    ops = [
        op
        for op in function.body.block.ops
        if isinstance(op, RuledOp) and op.name.startswith("aten.")
    ]
    probes = [result for op in ops for result in op.results if result.first_use is not None]
    end.operands = [
        Builder(end, probe.op).reshard(probe, _replicated(layout_of(probe))) for probe in probes
    ]
    refresh_signature(function)
    convention = replace(convention_of(module), outputs=None, metrics=None, grad_norm=False)
    set_convention(module, convention)
    # With every value kept, no budget could be met.
    set_options(module, replace(options_of(module), memory_limit=None, recompute=None, tiles=None))
    return probes


def _replicated(layout: Layout) -> Layout:
    return Layout.replicated(layout.mesh, layout.shape)


def _blame(probe: OpResult, found: Deviation) -> ShardirError:
    """Returns the error for a value that is right on one device and wrong on the mesh."""
    op = probe.op
    assert isinstance(op, RuledOp)
    operands = ", ".join(repr(layout_of(value)) for value in op.tensors)
    layouts = f"{operands} -> {layout_of(probe)!r}"
    what = f"{op.arg('target') or op.name} in the {origin_of(op).phase} phase"
    message = f"the first value that differs is that of {what}, run as {layouts}: {found.detail}"
    return error_at(op, message)


def _first_untraced(
    probes: Sequence[OpResult],
    values: Sequence[torch.Tensor],
    eager_forward: Callable[[], object],
    rtol: float,
) -> ShardirError | None:
    """Returns an error at the first line whose last eager result the program does not compute.

    The trace may have reshaped or transposed a value, so the order of its elements is ignored.
    """
    by_line: dict[tuple[Line, int], list[tuple[OpResult, torch.Tensor]]] = defaultdict(list)
    for probe, value in zip(probes, values, strict=True):
        origin = origin_of(probe.op)
        if origin.phase == Phase.FORWARD and value.is_floating_point():
            by_line[(origin.file, origin.line), value.numel()].append((probe, value))
    with torch.no_grad(), _LastResults() as results:
        eager_forward()
    for line, expected in results.found:
        candidates = by_line[line, expected.numel()]
        is_computed = any(_has_same_elements(value, expected, rtol) for _, value in candidates)
        if candidates and not is_computed:
            last_probe, _ = candidates[-1]
            return error_at(
                last_probe.op,
                "the first value that differs is on this line, and it differs on one device too: "
                "the model's Python runs only once, so it must not depend on anything that changes "
                "between steps",
            )
    return None


def _has_same_elements(actual: torch.Tensor, expected: torch.Tensor, rtol: float) -> bool:
    got = actual.flatten().sort().values
    wanted = expected.flatten().sort().values
    return not deviation("", got, wanted, rtol, _ATOL).is_too_large


class _LastResults(TorchFunctionMode):
    """Keeps the last floating-point result of each visit to a source line."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Line, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            file, number = position(sys._getframe(1))
            line = os.path.basename(file), number
            if self.found and self.found[-1][0] == line:
                self.found.pop()
            self.found.append((line, result.clone()))
        return result
