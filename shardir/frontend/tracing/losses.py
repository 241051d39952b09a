"""Finding the loss and the metrics in what the model or `loss=` returned."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardir.support.errors import ShardirError


def loss_of_model(output: Any) -> torch.Tensor:
    """Returns the model's output, or its `loss`. Raises unless that is a floating-point scalar."""
    advice = "; put labels in the batch if the model takes them, or pass loss=fn(model, batch)"
    return _scalar_loss(output, "the model", advice)


def loss_and_metrics(result: Any, model_outputs: Sequence[Any]) -> tuple[torch.Tensor, Any]:
    """Splits what `loss=` returned: a loss, a pair `(loss, metrics)`, or a record with a `loss`.

    Of a model's own output only the scalars count as metrics. Its logits would be kept and gathered
    at every step.
    """
    is_pair = type(result) in (tuple, list) and len(result) == 2
    loss = _scalar_loss(result[0] if is_pair else result, "loss=", "")
    rest = result[1] if is_pair else result
    is_own = any(rest is output for output in model_outputs) or _is_output_class(rest)
    if is_pair and not is_own:
        return loss, rest
    metrics = {key: value for key, value in _fields(rest).items() if key != "loss"}
    return loss, {key: value for key, value in metrics.items() if not is_own or _is_scalar(value)}


def _scalar_loss(output: Any, source: str, advice: str) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor):
        found = f"a {type(output).__name__} with no loss"
    elif loss.numel() != 1 or not loss.is_floating_point():
        found = f"a {loss.dtype} tensor of shape {list(loss.shape)}"
    else:
        return loss.reshape(())
    raise ShardirError(
        f"the loss must be a floating-point scalar, but {source} returned {found}{advice}"
    )


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    return {}


def _is_output_class(value: Any) -> bool:
    """Returns whether a value is a Hugging Face output, which is both a dataclass and a dict."""
    return isinstance(value, Mapping) and dataclasses.is_dataclass(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0
