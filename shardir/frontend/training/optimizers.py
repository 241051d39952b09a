"""Reading a `torch.optim` optimizer."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardir.dialects.optim import AdamOp, SgdOp, UpdateOp
from shardir.errors import ShardirError
from shardir.frontend.tracing.model_tensors import LIVE_REF
from shardir.interop.private.tracing import has_accumulation_hooks, has_step_hooks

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


def is_fusable(optimizer: object) -> bool:
    """A subclass may change the maths, so only the classes themselves are."""
    return type(optimizer) in _OPS


def fits_in_program(optimizers: Sequence[torch.optim.Optimizer]) -> bool:
    """Whether a program can hold the whole update. Otherwise it returns the gradients, for the optimizers' own code."""
    return len(optimizers) == 1 and is_fusable(optimizers[0]) and not has_step_hooks(optimizers[0])


def optimizers_in(argument: Any) -> list[torch.optim.Optimizer]:
    """The optimizers that `optimizer=` names: none, one or a list, without accelerate's wrapper."""
    items = [] if argument is None else list(argument) if isinstance(argument, list | tuple) else [argument]
    found = [item.optimizer if type(item).__name__ == "AcceleratedOptimizer" else item for item in items]
    if odd := [item for item in found if not isinstance(item, torch.optim.Optimizer)]:
        raise ShardirError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {type(odd[0]).__name__}")
    return found


def parameters_of(optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def groups_of(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[Group]:
    if not fits_in_program([optimizer]):
        what = "step hooks are" if is_fusable(optimizer) else f"the optimizer {type(optimizer).__name__} is"
        raise ShardirError(
            f"{what} not supported in an exported program, which holds only torch.optim.SGD, Adam or AdamW; "
            "parallelize takes any optimizer"
        )
    held_by([optimizer], model)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return [fused_group(optimizer, group, names) for group in optimizer.param_groups]


def held_by(optimizers: Sequence[torch.optim.Optimizer], model: torch.nn.Module) -> set[str]:
    """The names of the parameters that a step with these optimizers trains."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    found: set[str] = set()
    for optimizer in optimizers:
        if (
            closure := inspect.signature(type(optimizer).step).parameters.get("closure")
        ) and closure.default is closure.empty:
            raise ShardirError(f"{type(optimizer).__name__} needs a closure; use shardir.distribute with your own loop")
        for index, group in enumerate(optimizer.param_groups):
            found.update(_names_in(group, index, names))
            if any(map(has_accumulation_hooks, group["params"])):
                raise ShardirError(
                    "a parameter has post-accumulate hooks, and a compiled step would not run them; "
                    "use shardir.distribute with your own loop"
                )
    return found


def _names_in(group: Mapping[str, Any], index: int, names: Mapping[int, str]) -> tuple[str, ...]:
    """A live tensor that the model lacks is a parameter that the loop has replaced. It gets no gradient any more."""
    for parameter in group["params"]:
        if id(parameter) not in names and LIVE_REF not in vars(parameter):
            raise ShardirError(
                f"the optimizer's group {index} holds a tensor of shape {list(parameter.shape)} that is no parameter "
                "of the model; register it in the model, and build the optimizer from model.parameters()"
            )
    found = tuple(names[id(parameter)] for parameter in group["params"] if id(parameter) in names)
    if len(set(found)) != len(found):
        twice = next(name for name in found if found.count(name) > 1)
        raise ShardirError(f"the optimizer's group {index} holds {twice!r} twice; list a tied weight once")
    return found


def fused_group(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], names: Mapping[int, str]) -> Group:
    """`names` has the model's parameters by `id`. Any other tensor of the group is left out."""
    op = _OPS[type(optimizer)]
    parameters = tuple(names[id(parameter)] for parameter in group["params"] if id(parameter) in names)
    flags = {"maximize": group["maximize"]}
    if op is SgdOp:
        flags["nesterov"] = group["nesterov"]
        slots = op.SLOT_NAMES if group["momentum"] else ()
    else:
        flags["decoupled"] = group["decoupled_weight_decay"]
        slots = op.SLOT_NAMES if group["amsgrad"] else op.SLOT_NAMES[:-1]
    return Group(op, parameters, slots, {name: True for name, on in flags.items() if on}, hyperparameters_of(group))
