"""Records `torch.cond` as both of its branches, and a choice between their results.

`torch.where` alone would send zeros into the branch that is not taken, and zero times an infinity
there would spoil the gradients. So what that branch gives back is dropped too.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardir.frontend.tracing.gradients import nodes_since
from shardir.frontend.tracing.recorder import Recorder
from shardir.frontend.tracing.sources import error_here
from shardir.frontend.tracing.tape import now
from shardir.interop import trees
from shardir.interop.private.checks import replacing_tensor_checks
from shardir.interop.private.tracing import newest_autograd_node, replacing_cond

Branch = Callable[..., Any]


def recording_branches(recorder: Recorder) -> AbstractContextManager[None]:
    """Returns a context in which `torch.cond` can be traced."""
    return replacing_cond(partial(_cond, recorder))


def recording_checks(recorder: Recorder) -> AbstractContextManager[None]:
    """Returns a context in which `torch._check_tensor_all`, a branch that only raises, is traced."""

    def check(original: Branch, error: type, condition: Any, message: Branch | None = None) -> None:
        is_unknown = recorder.has_no_values(condition) and condition.dtype == torch.bool
        assertions = recorder.assertions
        if not is_unknown or not assertions.can_assert(recorder.read(condition), sys._getframe(1)):
            return original(error, condition, message)
        text = str(message()) if message else ""
        assertions.add(recorder.read(condition), error.__name__, text)

    return replacing_tensor_checks(check)


def plain_cond(pred: Any, true_fn: Branch, false_fn: Branch, operands: Sequence[Any] = ()) -> Any:
    """Does `torch.cond` in plain Python, for a condition whose value can be read."""
    return (true_fn if pred else false_fn)(*operands)


def _cond(
    recorder: Recorder, pred: Any, true_fn: Branch, false_fn: Branch, operands: Sequence[Any] = ()
) -> Any:
    if isinstance(pred, Tensor) and pred.numel() != 1:
        shape = list(pred.shape)
        recorder.refuse(error_here(f"the condition of torch.cond must be one value, not {shape}"))
    if not recorder.has_no_values(pred):
        return plain_cond(pred, true_fn, false_fn, operands)
    is_true = pred.reshape(()).bool()
    if_true, tree = _traced(recorder, true_fn, operands, is_true)
    if_false, other_tree = _traced(recorder, false_fn, operands, ~is_true)
    if tree != other_tree or _types(if_true) != _types(if_false):
        recorder.refuse(
            error_here(
                "the branches of torch.cond must return the same shapes and dtypes, but give "
                f"{_types(if_true)} and {_types(if_false)}"
            )
        )
    return trees.unflatten(tree, list(map(partial(torch.where, is_true), if_true, if_false)))


def _traced(
    recorder: Recorder, branch: Branch, operands: Sequence[Any], is_taken: Tensor
) -> tuple[list[Tensor], trees.Tree]:
    """Runs a branch, and has it give gradients to what it reads only if it `is_taken`."""
    start = newest_autograd_node()
    draws = len(recorder.draws.calls)
    outer = recorder.frozen_before
    recorder.frozen_before = now()
    recorder.assertions.excuses.append(recorder.read(~is_taken))
    try:
        results, tree = trees.flatten(branch(*operands))
    finally:
        recorder.frozen_before = outer
        recorder.assertions.excuses.pop()
    torch.clear_autocast_cache()  # or code after the branch would use its casts of the weights
    if len(recorder.draws.calls) > draws:
        recorder.note_inexact("a branch of torch.cond draws random numbers")
    nodes = nodes_since(start, [result.grad_fn for result in results])
    for node in nodes:
        leaves = [following not in nodes for following, _ in node.next_functions]
        if any(leaves):
            node.register_hook(partial(_masked, is_taken, leaves))
    return results, tree


def _masked(
    is_taken: Tensor, leaves: Sequence[bool], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.where(is_taken, gradient, 0) if leaving and gradient is not None else gradient
        for gradient, leaving in zip(gradients, leaves, strict=True)
    )


def _types(tensors: Sequence[Tensor]) -> list[tuple[list[int], torch.dtype]]:
    return [(list(tensor.shape), tensor.dtype) for tensor in tensors]
