"""The optimizers' updates as formulas on tensors, hyperparameters included."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardir.dialects.optim import AdamOp, UpdateOp

Named = Mapping[str, Tensor]


def update(op: UpdateOp, parameter: Tensor, gradient: Tensor, *rest: Tensor) -> list[Tensor]:
    """Returns the new parameter and slots, given the values of the op's operands."""
    names = [*op.slots, *op.hyperparameters, *op.guards]
    given = {name: torch.tensor(value, dtype=torch.float64) for name, value in op.DEFAULTS.items()}
    given |= dict(zip(names, rest, strict=True))
    olds = [parameter, *(given[name] for name in op.slots)]
    wide = torch.promote_types(parameter.dtype, torch.float32)
    gradient = gradient.to(wide)
    if "grad_scale" in given:
        gradient = gradient / given["grad_scale"]
    if op.arg("maximize"):
        gradient = -gradient
    formula = _adam if isinstance(op, AdamOp) else _sgd
    news = formula(op, parameter.to(wide), gradient, given)
    news = [new.to(old.dtype) for new, old in zip(news, olds, strict=True)]
    if "skip" not in given:
        return news
    return [torch.where(given["skip"] != 0, old, new) for old, new in zip(olds, news, strict=True)]


def _sgd(op: UpdateOp, parameter: Tensor, gradient: Tensor, given: Named) -> list[Tensor]:
    gradient = gradient + given["weight_decay"] * parameter
    if not op.slots:
        return [parameter - given["lr"] * gradient]
    momentum = given["momentum"]
    old = given["momentum_buffer"]
    carried = momentum * old + (1 - given["dampening"]) * gradient
    has_momentum = momentum != 0
    buffer = torch.where(has_momentum & (given["step"] > 0), carried, gradient)
    direction = gradient + momentum * buffer if op.arg("nesterov") else buffer
    slots = [torch.where(has_momentum, buffer, old), given["step"] + has_momentum]
    return [parameter - given["lr"] * direction, *slots]


def _adam(op: UpdateOp, parameter: Tensor, gradient: Tensor, given: Named) -> list[Tensor]:
    if op.arg("decoupled"):
        parameter = parameter * (1 - given["lr"] * given["weight_decay"])
    else:
        gradient = gradient + given["weight_decay"] * parameter
    beta1 = given["beta1"]
    beta2 = given["beta2"]
    step = given["step"] + 1
    mean = beta1 * given["exp_avg"] + (1 - beta1) * gradient
    square = beta2 * given["exp_avg_sq"] + (1 - beta2) * gradient * gradient
    peaks = [torch.maximum(given["max_exp_avg_sq"], square)] if "max_exp_avg_sq" in given else []
    scale = (peaks[0] if peaks else square).sqrt() / (1 - beta2**step).sqrt() + given["eps"]
    return [parameter - given["lr"] / (1 - beta1**step) * mean / scale, mean, square, step, *peaks]
