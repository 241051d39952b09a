"""Sharding a model before its first batch. The first program then plans the layouts, and moves the state to them."""

from collections.abc import Mapping

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from shardir.backend.env import Env
from shardir.comm.agreement import fingerprint, require_same_program, together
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
from shardir.options.definitions import Options
from shardir.passes.manager import PassManager
from shardir.passes.order import FOR_STARTUP
from shardir.passes.sharding.zero import zero_axes, zero_layout
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.start import start
from shardir.session.compiler import take_recorded_rng
from shardir.session.first_layouts import planned_layouts
from shardir.session.traces.source import weights_of


def place(
    model: torch.nn.Module, mesh: Mesh, options: Options, world: World
) -> tuple[ShardedState, Mapping[int, Env]]:
    """Starts the state from rank 0's weights, or from the initializers of a lazy model. Collective."""
    module, _ = together(world.all_gather_object, lambda: _startup_program(model, mesh, options))
    if not world.simulated:
        take_recorded_rng(module, world)
        require_same_program(world.all_gather_object(fingerprint(module)))
    PassManager(FOR_STARTUP).run(module)
    state = ShardedState(module, world.ranks, world.device)
    envs = start(module, world, state, weights_of(model, module), None, "eager").envs
    state.provisional.update(state.entries)
    for env in envs.values():
        env.rng.is_provisional = True
    return state, envs


def _startup_program(model: torch.nn.Module, mesh: Mesh, options: Options) -> ModuleOp:
    """A parameter that the plan leaves open is split over all that a plan might use, so no rank holds too much."""
    startup = Startup()
    startup.add_model(tensors_in(model), None)
    step = FuncOp("step", ((), ()), Region(Block([ReturnOp()])))
    module = ModuleOp([MeshOp.of(mesh), *startup.states.values(), startup.function(), step])
    may_rise = options.zero is None and options.memory_limit and mesh.axes_for(AxisRole.ZERO)
    zero = 3 if may_rise else options.zero
    set_options(module, Options(zero=zero, zero_group=options.zero_group))
    mesh = mesh_of(PassManager("group-zero").run(module))
    axes = tuple(axis for axis in mesh.axes if axis.size > 1 and not axis.splits_batch)
    by_zero = zero_axes(module) if zero == 3 else ()
    planned = planned_layouts(module, model, options.plan)
    for name, state in states_of(module).items():
        layout = Layout.replicated(mesh, state.tensor.shape)
        if state.role == "parameter":
            layout = (
                zero_layout(planned[name], by_zero)
                if name in planned
                else zero_layout(layout, axes + by_zero)
            )
        state.type = with_layout(state.type, layout)
    return module
