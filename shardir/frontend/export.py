"""From a model, a batch and an optimizer to a program.

`program_of` builds the IR for one trace, and sessions use it too. `export_step` also traces, and
refuses a model whose Python would have to run again at later steps.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shardir.dialects.convention import CallingConvention, Hyperparameter, set_convention
from shardir.dialects.default_tiles import set_default_tiles
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.symbols import declare_symbols
from shardir.dialects.dist.types import MeshAttr
from shardir.dialects.module import FORMAT_VERSION
from shardir.dialects.module_attributes import write_attributes
from shardir.dialects.settings import set_options
from shardir.frontend.dynamic.exporting import trace_named_dims
from shardir.frontend.dynamic.named_dims import named_dims
from shardir.frontend.inputs import default_type, input_types
from shardir.frontend.options import check_options
from shardir.frontend.step_function import step_function
from shardir.frontend.traced_step import TracedStep, trace_step
from shardir.frontend.tracing.devices import HOST, device_of
from shardir.frontend.tracing.trace import Loss
from shardir.frontend.tracing.variables import Variables
from shardir.frontend.training.optimizers import Group, optimizers_in
from shardir.frontend.training.startup import Startup
from shardir.interop import trees
from shardir.interop.assumptions import Assumptions
from shardir.interop.autocast import without_autocast
from shardir.ir.program import Program
from shardir.options.definitions import Options
from shardir.passes.adding import add_passes
from shardir.passes.manager import PassManager
from shardir.passes.order import PIPELINE
from shardir.passes.planning.given import apply_plan
from shardir.support.collector import no_collection
from shardir.support.errors import ShardirError


@no_collection()
def export_step(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    optimizer: torch.optim.Optimizer | None,
    loss: Loss | None,
    options: Options,
) -> Program:
    """Returns a program that stands for every step of the model, or raises if none can."""
    traced, retrace = _traced(model, batch, mesh, optimizer, loss, options)
    _refuse_reads_from_outside(traced, retrace)
    if traced.trace.surroundings.effects:
        _refuse_later_steps_that_differ(retrace() if traced.job.variables else traced, retrace)
    return PassManager(PIPELINE.through("imported")).run(program_of(traced, mesh))


def first_step_exporter(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    optimizer: torch.optim.Optimizer | None,
    loss: Loss | None,
    options: Options,
) -> tuple[Program, Callable[[Mesh], Program] | None]:
    """Returns what `export_first_step` does, and a way to export for another mesh if that differs.

    It differs in more than its layouts only if the model has a manual region.
    """

    def export(other: Mesh) -> Program:
        return program_of(_traced(model, batch, other, optimizer, loss, options)[0], other)

    with no_collection():
        traced, _ = _traced(model, batch, mesh, optimizer, loss, options)
        return program_of(traced, mesh), export if traced.trace.reads_mesh else None


def export_first_step(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    **options: Any,
) -> Program:
    """Returns a program that is only costed or checked, so the model's later steps may differ."""
    program, _ = first_step_exporter(model, batch, mesh, optimizer, loss, Options(**options))
    return program


def _traced(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    optimizer: object,
    loss: Loss | None,
    options: Options,
) -> tuple[TracedStep, Callable[[], TracedStep]]:
    """Returns the step's trace, and a function that traces it again with fixed sizes."""
    check_request(model, batch, mesh, options, optimizer, loss)
    if len(optimizers := optimizers_in(optimizer)) > 1:
        raise ShardirError(
            "an exported program holds one optimizer; parallelize takes a list of them"
        )
    only = next(iter(optimizers), None)

    def trace(variables: Variables | None = None) -> TracedStep:
        device = _device_for(model, batch)
        return trace_step(
            model, batch, options, only, loss, variables=variables, device=device, mesh=mesh
        )

    traced = trace_named_dims(trace, batch, options.dynamic) if options.dynamic else trace()
    return traced, trace


def check_request(
    model: Any, batch: Any, mesh: Any, options: Options, optimizer: object, loss: object
) -> None:
    """Raises if the arguments or options are wrong, before any time goes into tracing."""
    _check_kinds(model, mesh, loss)
    check_options(options, model, _of_processes(mesh), training=optimizer is not None)
    input_types(batch, _of_processes(mesh), options.inputs)
    named_dims(batch, options.dynamic)


@no_collection()
@without_autocast()
def program_of(
    traced: TracedStep, mesh: Mesh, *, has_state: bool = False, strict_plan: bool = True
) -> Program:
    """Returns the one-device program for a trace, with its options and its plan.

    `has_state` is for a later program of a step, which needs no first values for the model's
    tensors. Without `strict_plan`, the plan may have entries for what the model no longer has.
    """
    job = traced.job
    options = traced.options
    mesh = _of_processes(mesh)
    types = input_types(
        job.batch, mesh, options.inputs, job.variables, keeps_groups=job.part is not None
    )
    tree = job.variables.tree(job.batch)
    call = traced.trace.call
    # A program that cannot pause takes the gradients of its outputs as further arguments.
    seeds = call.seeds if call and not traced.pauses else ()
    seed_types = [default_type(mesh, seed.meta.shape, seed.meta.dtype) for seed in seeds]

    startup = Startup(has_state)
    startup.add_model(job.states, job.precision)
    startup.add_captured(traced.captured)
    importing = Assumptions()
    with importing.recording() if job.variables else nullcontext():
        step = step_function(traced, [*types, *seed_types], startup)
    _name_arguments(step, tree)
    mesh_op = MeshOp.build([], [], mesh=MeshAttr(mesh))
    module = ModuleOp([mesh_op, *startup.states.values(), startup.function(), step])

    guards = dict.fromkeys([*traced.program_guards, *importing.guards])
    declare_symbols(module, traced.symbols, guards)
    write_attributes(module, {"version": FORMAT_VERSION})
    set_options(module, options)
    add_passes(module, options.passes)
    set_default_tiles(module, traced.trace.default_tiles)
    set_convention(module, _convention(traced, tree, len(seeds)))
    if isinstance(options.plan, Mapping):
        named = job.model.named_modules(prefix=job.prefix, remove_duplicate=False)
        modules = (name for name, _ in named)
        optional = _keys_of_family(job.model)
        apply_plan(module, options.plan, modules, strict=strict_plan, optional=optional)
    return Program(module)


def _name_arguments(step: FuncOp, tree: trees.Tree) -> None:
    """Names each argument after its path in the batch, as in `%input_ids`, if that is a word."""
    for argument, path in zip(step.args, trees.paths(tree), strict=False):
        name = "_".join(map(str, path))
        argument.name_hint = name if re.fullmatch("[A-Za-z_]+", name) else None


def _convention(traced: TracedStep, inputs: trees.Tree, seeds: int) -> CallingConvention:
    """Returns what the arguments and results of a trace's program mean."""
    job = traced.job
    trace = traced.trace
    call = trace.call
    trains = job.trained is not None
    needs_norm = traced.options.clip_grad_norm is not None or traced.options.may_skip
    return CallingConvention(
        training=trains or bool(call and call.seeded),
        inputs=inputs,
        outputs=trees.flatten(None)[1] if call else trace.output_tree,
        metrics=trace.metrics_tree,
        stored=len(trace.stored) + (len(trace.outputs) if call else 0),
        input_gradients=len(call.input_gradients) if call else 0,
        gradients=() if traced.groups else tuple(trace.gradients),
        unreduced=bool(job.call and job.call.unreduced),
        is_call=call is not None,
        seeds=seeds,
        needs_model=bool(trace.readings),
        hyperparameters=_hyperparameters(traced.groups),
        groups=tuple(tuple(group.parameters) for group in traced.groups),
        grad_norm=trains and needs_norm,
    )


def _device_for(model: torch.nn.Module, batch: Any) -> torch.device:
    """Returns the device to export for: the model's, or the GPU under a CUDA autocast."""
    device = device_of([*model.parameters(), *model.buffers(), *trees.flatten(batch)[0]])
    if device == HOST and torch.is_autocast_enabled("cuda") and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _keys_of_family(model: torch.nn.Module) -> set[str]:
    """Returns the keys of transformers' own plans, which may name layers that this model lacks."""
    plans = (
        getattr(module, name, None) for module in model.modules() for name in ("tp_plan", "ep_plan")
    )
    return {key for plan in plans if isinstance(plan, Mapping) for key in plan}


def _of_processes(mesh: Mesh) -> Mesh:
    """Returns `mesh` without the microbatch axis, which that of a compiled program has."""
    return mesh.with_axes(mesh.process_axes)


def _refuse_reads_from_outside(traced: TracedStep, retrace: Callable[[], TracedStep]) -> None:
    """Raises if the model reads a file, a clock or the like."""
    if not traced.trace.surroundings.gap:
        return
    gap = retrace().trace.surroundings.gap  # the first trace may only have filled a cache
    if gap:
        raise ShardirError(
            f"the forward pass {gap.deed}, but an exported program would keep the value that it "
            "got now; pass it in the batch, or use parallelize",
            gap.where,
        )


def _refuse_later_steps_that_differ(traced: TracedStep, retrace: Callable[[], TracedStep]) -> None:
    """Raises if the forward pass changes Python state so that a second step would differ."""
    around = traced.trace.surroundings
    with around.effects_applied():
        second = retrace()
        with second.trace.surroundings.effects_applied():
            has_settled = second.digest == traced.digest and second.trace.surroundings.holds_again()
    if not has_settled:
        places = {place.removeprefix("model.") for place in around.effects.places}
        listed = ", ".join(sorted(places)[:8])
        if len(places) > 8:
            listed += f" and {len(places) - 8} more"
        raise ShardirError(
            f"the forward pass changes the attributes {listed}, but an exported program runs no "
            "Python, so its steps will not; keep state in buffers, or use parallelize"
        )


def _check_kinds(model: object, mesh: object, loss: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ShardirError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise ShardirError(f"the mesh must be a shardir.Mesh, such as Mesh(dp=2), not {mesh!r}")
    if loss is not None and not callable(loss):
        raise ShardirError(f"loss must be a function of (model, batch), not {loss!r}")


def _hyperparameters(groups: Sequence[Group]) -> tuple[Hyperparameter, ...]:
    return tuple(
        Hyperparameter(index, name, value)
        for index, group in enumerate(groups)
        for name, value in group.hyperparameters.items()
    )
