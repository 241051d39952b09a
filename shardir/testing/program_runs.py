"""Running a program that is at any stage of its compile, to see what it computes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.api.step import Step
from shardir.comm.simulation.simulator import Simulator
from shardir.dialects.aten.op import RuledOp
from shardir.dialects.convention import convention_of, set_convention
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import StateAccess
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import body_ops, mesh_of, replace_mesh, steps_of
from shardir.dialects.pending import set_pending_passes
from shardir.dialects.settings import options_of, set_options
from shardir.interop import trees
from shardir.passes.finishing import is_lowered, part_to_run_as_written
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.passes.remarks import muted
from shardir.session.steps.program_steps import ProgramSteps

Tensors = Mapping[str, torch.Tensor]

_NEEDED = PIPELINE.without("canonicalize", "recompute", "tile", "fit-memory", "overlap")
"""The passes without which a program could not run. The others could only add their own faults."""


class Outcome(NamedTuple):
    """What one step of a program gives."""

    results: Tensors
    """Its outputs, metrics and gradient norm, by the words that an error has for them."""
    start: Tensors
    end: Tensors
    """The weights and buffers, before the step and after it."""


def run_once(module: ModuleOp, batch: Any, weights: Tensors, *, on_mesh: bool) -> Outcome:
    """Runs a step of a copy of `module` in the simulator, without the passes that it waits for.

    Unless it is to run `on_mesh`, it runs on one device, where layouts mean nothing.
    """
    module = module.clone() if on_mesh else on_one_device(module)
    set_pending_passes(module, ())
    _enlarge_updates(module)
    with muted(), torch.random.fork_rng(devices=[]):
        lowered = is_lowered(module)
        PassManager(part_to_run_as_written(_NEEDED, module) if lowered else _NEEDED).run(module)
        torch.manual_seed(0)
        with Step(ProgramSteps(module, Simulator(mesh_of(module)), weights or None)) as step:
            start = step.full_state_dict()
            torch.manual_seed(0)
            results = {"the output": step(batch), "the metrics": step.metrics}
            results["the gradient norm"] = step.grad_norm
            return Outcome(_named(results), start, step.full_state_dict())


def needs_its_mesh(module: ModuleOp) -> bool:
    """Returns whether a program has ops whose meaning depends on the ranks, such as collectives."""
    plain = RuledOp | ReshardOp | StateAccess
    ops = (op for op in body_ops(module) if op.dialect_name() != "func")
    return is_lowered(module) or any(
        not isinstance(op, plain) or "hop" in op.attributes for op in ops
    )


def is_laid_out(module: ModuleOp) -> bool:
    """Returns whether every tensor that the program's steps compute has a layout."""
    ops = (op for step in steps_of(module) for op in step.body.block.ops)
    results = [result for op in ops for result in op.results if is_tensor(result)]
    return all(tensor_of(result).layout for result in results)


def on_one_device(module: ModuleOp) -> ModuleOp:
    """Returns a copy of the program on a mesh whose axes all have size 1."""
    module = module.clone()
    mesh = Mesh.of(axis._replace(size=1) for axis in mesh_of(module).axes)
    replace_mesh(module, mesh, lambda layout: Layout.replicated(mesh, layout.shape))
    unset = dict.fromkeys(("stages", "schedule", "microbatches", "zero_group", "memory_limit"))
    set_options(module, replace(options_of(module), **unset))
    return module


def _enlarge_updates(module: ModuleOp) -> None:
    """Makes each update about as large as its gradient, whose scale Adam would otherwise hide."""
    convention = convention_of(module)
    hyperparameters = tuple(
        each._replace(default=1.0) if each.name in ("lr", "eps") else each
        for each in convention.hyperparameters
    )
    set_convention(module, replace(convention, hyperparameters=hyperparameters))


def _named(results: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    named = {}
    for name, value in results.items():
        tensors, tree = trees.flatten(value, lossy=True)
        for path, tensor in zip(trees.paths(tree), tensors, strict=True):
            named[name + "".join(f"[{key!r}]" for key in path)] = tensor
    return named
