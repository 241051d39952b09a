"""What TRL must do differently while a model is traced."""

import inspect
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from shardir.interop.private.patching import wrapping

AsHead = Callable[[torch.Tensor, torch.Tensor], AbstractContextManager[None]]
"""Given the hidden states and the head's weight, returns the block to compute their logits in."""


def unchunked_log_probabilities(
    as_head: AsHead = lambda *_: nullcontext(),
) -> AbstractContextManager[None]:
    """Has TRL compute its log probabilities in one piece.

    TRL loops over chunks of tokens and of the vocabulary, to bound one device's memory, and no
    option turns that off. In a trace of the global batch, that would cut across both splits, and
    fix the number of tokens. The same values in one piece are split like any other loss, and then
    each rank's part is tiled.
    """

    def replacement(original: Any) -> Any:
        return SimpleNamespace(apply=partial(_log_probabilities, original, as_head))

    return wrapping("trl.trainer.utils", "_ChunkedLogProbFunction", replacement)


def _log_probabilities(original: Any, as_head: AsHead, *arguments: Any) -> Any:
    names = list(inspect.signature(original.forward).parameters)[1:]
    given = {
        name: value for name, value in zip(names, arguments, strict=False) if value is not None
    }
    known = inspect.signature(_in_one_piece).parameters.keys()
    if not given.keys() <= known:  # such as a sampler's top-k tokens
        return original.apply(*arguments)
    with as_head(given["hidden"], given["weight"]):
        return _in_one_piece(**given)


def _in_one_piece(
    *,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    outputs: Collection[str],
    bias: torch.Tensor | None = None,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[torch.Tensor | None, ...]:
    """Returns what TRL's `ChunkedLogProbFunction` does. The parameters have its names."""
    logits = _logits(hidden, weight, bias, vocab_size)
    if logit_scale != 1:
        logits = logits * logit_scale
    if final_logit_softcapping is not None:
        logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
    if temperature != 1:
        logits = logits / temperature
    log_p = logits.log_softmax(-1)
    optional = {
        "entropy": lambda: -(log_p.exp() * log_p).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_p.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: _is_first_maximum(logits.detach(), targets),
    }
    chosen = -torch.nn.functional.nll_loss(log_p, targets, reduction="none")
    return (
        chosen,
        *(compute() if name in outputs else None for name, compute in optional.items()),
        None,
    )


def _is_first_maximum(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns `logits.argmax(-1) == targets`, by reductions that let the vocabulary be split."""
    own = -torch.nn.functional.nll_loss(logits, targets, reduction="none")
    is_earlier = torch.arange(logits.shape[-1], device=logits.device) < targets[:, None]
    return (own >= logits.amax(-1)) & (own > logits.where(is_earlier, -torch.inf).amax(-1))


def _logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, size: int | None
) -> torch.Tensor:
    """Returns the logits in fp32, for the first `size` tokens of a padded vocabulary."""
    if size is not None:
        weight = weight[:size]
        bias = None if bias is None else bias[:size]
    bias = None if bias is None else bias.to(hidden.dtype)
    return torch.nn.functional.linear(hidden, weight.to(hidden.dtype), bias).float()
