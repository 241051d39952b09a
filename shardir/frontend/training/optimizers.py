"""Reading a `torch.optim` optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardir.dialects.optim import AdamOp, SgdOp, UpdateOp
from shardir.errors import ShardirError
from shardir.interop.private.tracing import has_update_hooks

_OPS: dict[type, type[UpdateOp]] = {torch.optim.SGD: SgdOp, torch.optim.Adam: AdamOp, torch.optim.AdamW: AdamOp}


@dataclass(frozen=True)
class Group:
    """A parameter group: what is fixed when the step is compiled, and the current values of what may change."""

    op: type[UpdateOp]
    parameters: tuple[str, ...]
    slots: tuple[str, ...]
    flags: dict[str, bool]
    hyperparameters: dict[str, float]


def hyperparameters_of(group: Mapping[str, Any]) -> dict[str, float]:
    """The values of one of `optimizer.param_groups`, under the names that a program gives them."""
    if "betas" not in group:
        return {name: float(group[name]) for name in SgdOp.DEFAULTS}
    values = {**group, "beta1": group["betas"][0], "beta2": group["betas"][1]}
    return {name: float(values[name]) for name in AdamOp.DEFAULTS}


def groups_of(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[Group]:
    # A subclass may change the maths, so only the classes themselves pass.
    if (op := _OPS.get(type(optimizer))) is None:
        raise ShardirError(
            f"the optimizer {type(optimizer).__name__} is not supported; use torch.optim.SGD, Adam or AdamW"
        )
    if has_update_hooks(optimizer):
        raise ShardirError(
            "the optimizer has step hooks, or a parameter has post-accumulate hooks, and a compiled step would not "
            "run them; remove them, and run that code between steps"
        )
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [_group(op, group, _names_in(group, index, names)) for index, group in enumerate(optimizer.param_groups)]


def _names_in(group: Mapping[str, Any], index: int, names: Mapping[int, str]) -> tuple[str, ...]:
    for parameter in group["params"]:
        if id(parameter) not in names:
            raise ShardirError(
                f"the optimizer's group {index} holds a tensor of shape {list(parameter.shape)} that is no parameter "
                "of the model; register it in the model, and build the optimizer from model.parameters()"
            )
    found = tuple(names[id(parameter)] for parameter in group["params"])
    if len(set(found)) != len(found):
        twice = next(name for name in found if found.count(name) > 1)
        raise ShardirError(f"the optimizer's group {index} holds {twice!r} twice; list a tied weight once")
    return found


def _group(op: type[UpdateOp], group: Mapping[str, Any], parameters: tuple[str, ...]) -> Group:
    flags = {"maximize": group["maximize"]}
    if op is SgdOp:
        flags["nesterov"] = group["nesterov"]
        slots = op.SLOT_NAMES if group["momentum"] else ()
    else:
        flags["decoupled"] = group["decoupled_weight_decay"]
        slots = op.SLOT_NAMES if group["amsgrad"] else op.SLOT_NAMES[:-1]
    return Group(op, parameters, slots, {name: True for name, on in flags.items() if on}, hyperparameters_of(group))
