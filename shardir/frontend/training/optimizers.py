"""Reads a `torch.optim` optimizer: what it trains, and whether a program can hold its update."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardir.dialects.optim import AdamOp, SgdOp, UpdateOp
from shardir.frontend.tracing.model_tensors import LIVE_REF
from shardir.interop.private.hooks import has_accumulation_hooks, has_step_hooks
from shardir.support.errors import ShardirError

_OPS: dict[type, type[UpdateOp]] = {
    torch.optim.SGD: SgdOp,
    torch.optim.Adam: AdamOp,
    torch.optim.AdamW: AdamOp,
}


@dataclass(frozen=True)
class Group:
    """One of an optimizer's parameter groups, as a program updates it."""

    op: type[UpdateOp]
    parameters: tuple[str, ...]
    """Their names in the model."""
    slots: tuple[str, ...]
    """The names of what the optimizer keeps for each parameter, such as its moments."""
    flags: dict[str, bool]
    """The switches that are on. They are fixed when the step is compiled."""
    hyperparameters: dict[str, float]
    """Their current values. They are arguments of the step, so a scheduler may change them."""


def hyperparameters_of(group: Mapping[str, Any]) -> dict[str, float]:
    """Returns the values in one of `optimizer.param_groups`, under a program's names for them."""
    if "betas" not in group:
        return {name: float(group[name]) for name in SgdOp.DEFAULTS}
    values = {**group, "beta1": group["betas"][0], "beta2": group["betas"][1]}
    return {name: float(values[name]) for name in AdamOp.DEFAULTS}


def is_fusable(optimizer: object) -> bool:
    """Whether an op of the `optim` dialect does what this optimizer does.

    A subclass may change the maths, so only torch's own classes count.
    """
    return type(optimizer) in _OPS


def fits_in_program(optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    """Whether a program can hold the whole update.

    Otherwise it returns the gradients, and the optimizers' own code runs on them.
    """
    return len(optimizers) == 1 and is_fusable(optimizers[0]) and not has_step_hooks(optimizers[0])


def optimizers_in(argument: Any) -> list[torch.optim.Optimizer]:
    """Returns the optimizers in an `optimizer=` argument, which is None, one, or a list."""
    if argument is None:
        return []
    items = argument if isinstance(argument, list | tuple) else [argument]
    return [_unwrapped(item) for item in items]


def _unwrapped(item: Any) -> torch.optim.Optimizer:
    if type(item).__name__ == "AcceleratedOptimizer":  # by name, as accelerate may be absent
        item = item.optimizer
    if not isinstance(item, torch.optim.Optimizer):
        raise ShardirError(
            "optimizer must be a torch.optim.Optimizer or a list of them, "
            f"not {type(item).__name__}"
        )
    return item


def parameters_of(optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def groups_of(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[Group]:
    """Returns the groups of an optimizer, or raises if a program cannot hold its update."""
    if not fits_in_program([optimizer]):
        kind = type(optimizer).__name__
        what = "step hooks are" if is_fusable(optimizer) else f"the optimizer {kind} is"
        raise ShardirError(
            f"{what} not supported in an exported program, which holds only torch.optim.SGD, "
            "Adam or AdamW; parallelize takes any optimizer"
        )
    held_by([optimizer], model)  # for its checks
    names = _names_by_id(model)
    return [fused_group(optimizer, group, names) for group in optimizer.param_groups]


def held_by(optimizers: Sequence[torch.optim.Optimizer], model: torch.nn.Module) -> set[str]:
    """Returns the names of the parameters that a step with these optimizers trains.

    Raises if a compiled step could not train them as the optimizers do.
    """
    names = _names_by_id(model)
    found: set[str] = set()
    for optimizer in optimizers:
        _refuse_closure(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            found.update(_names_in(group, index, names))
            if any(map(has_accumulation_hooks, group["params"])):
                raise ShardirError(
                    "a parameter has post-accumulate hooks, and a compiled step would not run "
                    "them; use shardir.distribute with your own loop"
                )
    return found


def _names_by_id(model: torch.nn.Module) -> dict[int, str]:
    return {id(parameter): name for name, parameter in model.named_parameters()}


def _refuse_closure(optimizer: torch.optim.Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ShardirError(
            f"{type(optimizer).__name__} needs a closure; use shardir.distribute with your own loop"
        )


def _names_in(group: Mapping[str, Any], index: int, names: Mapping[int, str]) -> list[str]:
    """Returns the names of a group's parameters. Each must be the model's, and be listed once."""
    found = []
    for parameter in group["params"]:
        if id(parameter) in names:
            found.append(names[id(parameter)])
        # A live tensor that the model lacks was replaced by the loop, and just gets no gradient.
        elif LIVE_REF not in vars(parameter):
            raise ShardirError(
                f"the optimizer's group {index} holds a tensor of shape {list(parameter.shape)} "
                "that is no parameter of the model; register it in the model, and build the "
                "optimizer from model.parameters()"
            )
    if len(set(found)) != len(found):
        twice = next(name for name in found if found.count(name) > 1)
        raise ShardirError(
            f"the optimizer's group {index} holds {twice!r} twice; list a tied weight once"
        )
    return found


def fused_group(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], names: Mapping[int, str]
) -> Group:
    """Describes one of the `param_groups` of a fusable optimizer.

    `names` has the model's parameters by `id`. Any other tensor of the group is left out.
    """
    op = _OPS[type(optimizer)]
    parameters = tuple(
        names[id(parameter)] for parameter in group["params"] if id(parameter) in names
    )
    flags = {"maximize": group["maximize"]}
    if op is SgdOp:
        flags["nesterov"] = group["nesterov"]
        slots = op.SLOT_NAMES if group["momentum"] else ()
    else:
        flags["decoupled"] = group["decoupled_weight_decay"]
        slots = op.SLOT_NAMES if group["amsgrad"] else op.SLOT_NAMES[:-1]
    flags_on = {name: True for name, is_on in flags.items() if is_on}
    return Group(op, parameters, slots, flags_on, hyperparameters_of(group))
