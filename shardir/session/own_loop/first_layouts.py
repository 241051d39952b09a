"""The layouts that a plan gives the parameters before there is a trace.

Calls that run op by op keep them.
"""

from collections.abc import Mapping

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StateOp
from shardir.dialects.module import mesh_of, states_of
from shardir.passes.planning.given import annotate
from shardir.passes.remarks import muted


def planned_layouts(
    module: ModuleOp, model: torch.nn.Module, plan: str | Mapping[str, str] | None
) -> dict[str, Layout]:
    """Returns the layout of each parameter that the plan names.

    `module` declares the model's state, and has no step. So styles go by the layers' classes, and
    Megatron's plan by the order of the linear layers.
    """
    if plan == "megatron":
        plan = _megatron(model)
    entries = plan if isinstance(plan, Mapping) else {}
    mesh = mesh_of(module)
    module = module.clone()
    with muted():  # the first program checks the plan
        annotate(module, entries, (name for name, _ in model.named_modules()), strict=False)
    tables = {
        f"{name}.weight"
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.Embedding)
    }
    states = (state for state in states_of(module).values() if state.role == "parameter")
    layouts = {
        state.symbol: state.tensor.layout or _hinted(module, state, state.symbol in tables)
        for state in states
    }
    # A plan that splits an axis has made another mesh, which the state is not on yet.
    return {name: layout for name, layout in layouts.items() if layout and layout.mesh == mesh}


def plan_for_part(
    plan: str | Mapping[str, str] | None, model: torch.nn.Module, module: torch.nn.Module
) -> str | Mapping[str, str] | None:
    """Returns the plan for a submodule's own program. A lone layer cannot tell its Megatron style."""
    return _megatron(model) if plan == "megatron" and isinstance(module, torch.nn.Linear) else plan


def _hinted(module: ModuleOp, state: StateOp, is_table: bool) -> Layout | None:
    """Returns the layout that a style such as "colwise" asks for, if the state has one."""
    if state.hint is None:
        return None
    mesh = mesh_of(module)
    # A hint names the dim of a linear layer. An embedding has its features in the other.
    split = 1 - state.hint.dim if is_table else state.hint.dim
    dims = [
        (Factor(size, mesh.resolve(state.hint.axis) if dim == split else ()),)
        for dim, size in enumerate(state.tensor.shape)
    ]
    return Layout.of(mesh, dims)


def _megatron(model: torch.nn.Module) -> dict[str, str]:
    """Returns a plan that splits each module's last linear layer by row, the others by column."""
    plan: dict[str, str] = {}
    for prefix, parent in model.named_modules():
        children = parent.named_children()
        layers = [
            f"{prefix}.{name}".lstrip(".")
            for name, child in children
            if isinstance(child, torch.nn.Linear)
        ]
        if len(layers) > 1:
            plan |= dict.fromkeys(layers[:-1], "colwise") | {layers[-1]: "rowwise"}
    return plan
