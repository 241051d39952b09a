"""What TRL must do differently while a model is traced."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from shardir.interop.private.patching import wrapping

_MODULE = "trl.trainer.utils"


def unchunked_log_probabilities() -> AbstractContextManager[None]:
    """TRL loops over chunks of tokens and of the vocabulary, to bound one device's memory.

    In a trace of the global batch, that would cut across both splits, and fix the number of tokens. The same values
    in one piece are split like any other loss.
    """
    return wrapping(
        _MODULE, "_ChunkedLogProbFunction", lambda own: SimpleNamespace(apply=partial(_log_probabilities, own))
    )


def _log_probabilities(original: Any, *arguments: Any) -> Any:
    if any(extra is not None for extra in arguments[9:]):  # a restricted vocabulary, or scores of other tokens
        return original.apply(*arguments)
    return _in_one_piece(*arguments[:9])


def _in_one_piece(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    _chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: Collection[str],
) -> tuple[torch.Tensor | None, ...]:
    logits = torch.nn.functional.linear(
        hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    )
    logits = logits.float() if scale == 1 else logits.float() * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logits = logits if temperature == 1 else logits / temperature
    log_p = logits.log_softmax(-1)
    optional = {
        "entropy": lambda: -(log_p.exp() * log_p).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_p.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    chosen = -torch.nn.functional.nll_loss(log_p, targets, reduction="none")
    return chosen, *(compute() if name in outputs else None for name, compute in optional.items()), None
