"""Finding the first value inside a step that is wrong."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Phase, error_at, origin_of
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import refresh_signature, replace_mesh, return_of, steps_of
from shardir.dialects.settings import options_of, set_options, update_options
from shardir.frontend.tracing.sources import position
from shardir.ir.program import Program
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.support.errors import ShardirError

Line = tuple[str, int]


class Difference(NamedTuple):
    name: str
    ratio: float
    """The largest difference over its tolerance."""
    detail: str


def difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: float
) -> Difference:
    """Compares two tensors. `rtol` is relative to the largest element, since small ones may come from cancellation."""
    if actual.shape != expected.shape:
        return Difference(
            name, torch.inf, f"its shape is {list(actual.shape)}, not {list(expected.shape)}"
        )
    if not expected.numel():
        return Difference(name, 0.0, "")
    exact = not (expected.is_floating_point() or expected.is_complex())
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, wanted = actual.detach().to(wide).flatten(), expected.detach().to(wide).flatten()
    equal = (got == wanted) | (got.isnan() & wanted.isnan())
    errors = (got - wanted).abs().nan_to_num(torch.inf, torch.inf).masked_fill(equal, 0)
    sizes = wanted.abs().nan_to_num(0, 0)
    masks = (
        sizes > 1e30
    )  # an attention mask holds the lowest float, which says nothing of the other elements
    allowed = (
        0.5 if exact else atol + rtol * torch.where(masks, sizes, sizes.masked_fill(masks, 0).max())
    )
    ratios = (errors / allowed).masked_fill(equal, 0)
    at = int(ratios.argmax())
    where = (
        f" at {[int(i) for i in torch.unravel_index(torch.tensor(at), expected.shape)]}"
        if expected.dim()
        else ""
    )
    return Difference(
        name,
        float(ratios[at]),
        f"{got[at].item():.6g}{where}, where it should be {wanted[at].item():.6g}",
    )


def locate(
    program: Program,
    weights: Mapping[str, torch.Tensor],
    batch: Any,
    eager_forward: Callable[[], object],
    rtol: float,
) -> ShardirError | None:
    """Compares every value on the mesh with the same one on one device, and then those with the eager forward."""
    seed = torch.get_rng_state()

    def values_on(module: ModuleOp) -> Sequence[torch.Tensor]:
        torch.set_rng_state(seed)
        values = Step._on(Simulator(Program(module).mesh), Program(module.clone()), weights)(batch)
        return values if isinstance(values, tuple) else [values]

    module = program.module.clone()
    probes = _expose(module)
    try:
        sharded, dense = values_on(module), values_on(_on_one_device(module))
    except ShardirError:
        return None
    for probe, actual, expected in zip(probes, sharded, dense, strict=True):
        if (found := difference("", actual, expected, 5 * rtol, 1e-6)).ratio > 1:
            return _blame(probe, found)
    torch.set_rng_state(seed)
    return _first_untraced(probes, dense, eager_forward, 5 * rtol)


def _expose(module: ModuleOp) -> list[OpResult]:
    """Lays the program out as the plan does, and makes it return every value that it computes, replicated."""
    update_options(module, microbatches=1)
    PassManager(PIPELINE.only("canonicalize", "plan", "propagate")).run(module)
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
    set_convention(
        module, replace(convention_of(module), outputs=None, metrics=None, grad_norm=False)
    )
    set_options(module, replace(options_of(module), memory_limit=None, recompute=None, tiles=None))
    return probes


def _on_one_device(module: ModuleOp) -> ModuleOp:
    module = module.clone()
    mesh = Mesh.of(axis._replace(size=1) for axis in Program(module).mesh.axes)
    replace_mesh(module, mesh, lambda layout: Layout.replicated(mesh, layout.shape))
    set_options(module, replace(options_of(module), stages=None))
    return module


def _replicated(layout: Layout) -> Layout:
    return Layout.replicated(layout.mesh, layout.shape)


def _blame(probe: OpResult, found: Difference) -> ShardirError:
    op = probe.op
    assert isinstance(op, RuledOp)
    layouts = f"{', '.join(repr(layout_of(value)) for value in op.tensors)} -> {layout_of(probe)!r}"
    what = f"{op.arg('target') or op.name} in the {origin_of(op).phase} phase"
    return error_at(
        op,
        f"the first value that differs is that of {what}, run as {layouts}: {found.detail}",
    )


def _first_untraced(
    probes: Sequence[OpResult],
    values: Sequence[torch.Tensor],
    eager_forward: Callable[[], object],
    rtol: float,
) -> ShardirError | None:
    """The first line whose last eager result the program does not compute, in any order of its elements."""
    by_line: dict[tuple[Line, int], list[tuple[OpResult, torch.Tensor]]] = defaultdict(list)
    for probe, value in zip(probes, values, strict=True):
        if (origin := origin_of(probe.op)).phase == Phase.FORWARD and value.is_floating_point():
            by_line[(origin.file, origin.line), value.numel()].append((probe, value))
    with torch.no_grad(), _LastResults() as results:
        eager_forward()
    for line, expected in results.found:
        candidates = by_line[line, expected.numel()]
        if candidates and all(
            difference("", _sorted(v), _sorted(expected), rtol, 1e-6).ratio > 1
            for _, v in candidates
        ):
            return error_at(
                candidates[-1][0].op,
                "the first value that differs is on this line, and it differs on one device too: "
                "the model's Python runs only once, so it must not depend on anything that changes between steps",
            )
    return None


def _sorted(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().sort().values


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
