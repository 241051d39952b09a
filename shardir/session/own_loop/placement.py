"""Sharding a model before its first batch.

These layouts are provisional. The first program plans the real ones, and moves the state to them.
"""

import math
from dataclasses import replace

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from shardir.comm.world import World
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import with_layout
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.settings import set_options
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.frontend.training.startup import Startup
from shardir.options.cluster import Cluster
from shardir.options.definitions import Options
from shardir.passes.manager import PassManager
from shardir.passes.order import FOR_STARTUP, PIPELINE
from shardir.passes.sharding.zero import zero_axes, zero_layout
from shardir.session.compiler import on_every_rank
from shardir.session.own_loop.first_layouts import planned_layouts
from shardir.session.starting import Started, compile_and_start
from shardir.session.traces.source import weights_of

_TRAINING_BYTES = 16
"""What a parameter's element takes with its gradient and Adam's moments."""


def place(
    model: torch.nn.Module, mesh: Mesh, options: Options, world: World, is_mesh_open: bool = False
) -> Started:
    """Starts the state from rank 0's weights, or from a lazy model's initializers. Collective."""
    if is_mesh_open and _is_too_large_to_copy(model, options):
        options = replace(options, zero=3)
    if (
        options.chooses_offload
        and world.device.type != "cpu"
        and _crowds_the_limit(model, mesh, options)
    ):
        options = replace(options, offload=["weights"])
    module = on_every_rank(world, lambda: _startup_program(model, mesh, options))
    started = compile_and_start(module, world, weights_of(model, module), pipeline=FOR_STARTUP)
    started.state.provisional.update(started.state.entries)
    for env in started.executable.envs.values():
        env.rng.is_provisional = True
    return started


def _is_too_large_to_copy(model: torch.nn.Module, options: Options) -> bool:
    """Returns whether training with whole weights would take over half of a device's memory."""
    elements = sum(parameter.numel() for parameter in model.parameters())
    return _TRAINING_BYTES * elements > Cluster.of(options.cluster).memory / 2


def _crowds_the_limit(model: torch.nn.Module, mesh: Mesh, options: Options) -> bool:
    """Returns whether the weights alone take over half of the memory limit, however they are split."""
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    return size / mesh.size > (options.memory_limit or math.inf) / 2


def _startup_program(model: torch.nn.Module, mesh: Mesh, options: Options) -> ModuleOp:
    """Returns a program that declares and makes the model's tensors, and whose step is empty."""
    startup = Startup()
    startup.add_model(tensors_in(model), None)
    step = FuncOp("step", ((), ()), Region(Block([ReturnOp()])))
    module = ModuleOp([MeshOp.of(mesh), *startup.states.values(), startup.function(), step])

    budget_chooses_zero = options.zero is None and options.memory_limit
    zero = 3 if budget_chooses_zero and mesh.axes_for(AxisRole.ZERO) else options.zero
    kept = {name: getattr(options, name) for name in ("zero_group", "rng", "offload")}
    set_options(module, Options(zero=zero, **kept))
    PassManager(PIPELINE.only("group-zero")).run(module)
    _lay_out_states(module, planned_layouts(module, model, options.plan), zero == 3)
    return module


def _lay_out_states(module: ModuleOp, planned: dict[str, Layout], is_zero_3: bool) -> None:
    """Splits a parameter that is not `planned` over all the axes that a plan might use for it.

    So no rank holds more now than it will once the first program has chosen.
    """
    mesh = mesh_of(module)
    model_axes = tuple(axis for axis in mesh.axes if axis.size > 1 and not axis.splits_batch)
    by_zero = zero_axes(module) if is_zero_3 else ()
    for name, state in states_of(module).items():
        layout = Layout.replicated(mesh, state.tensor.shape)
        if state.role == "parameter" and name in planned:
            layout = zero_layout(planned[name], by_zero)
        elif state.role == "parameter":
            layout = zero_layout(layout, model_axes + by_zero)
        state.type = with_layout(state.type, layout)
