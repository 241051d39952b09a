"""What autograd's engine is about to do, and the hooks that users have given it."""

from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_C: Any = torch._C


def is_gradient_watched(tensor: torch.Tensor) -> bool:
    """Returns whether the user asked to see the tensor's gradient, by a hook or `retain_grad`."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def is_in_backward() -> bool:
    """Returns whether this thread is running a backward pass."""
    return _C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Returns whether the running backward pass has `retain_graph`."""
    return _C._autograd._get_current_graph_task_keep_graph()


def has_saved_tensors_hooks() -> bool:
    """Returns whether `torch.utils.checkpoint`, `save_on_cpu` or the like is under way."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_torch_func() -> bool:
    """Returns whether a transform such as `torch.func.grad` or `vmap` is under way."""
    return _C._are_functorch_transforms_active()


def will_run(node: torch.autograd.graph.Node) -> bool:
    """Returns whether the running backward pass goes through `node`, and not just up to it."""
    if not _C._will_engine_execute_node(node):
        return False
    return any(_is_needed(following) for following, _ in node.next_functions if following)


def _is_needed(node: torch.autograd.graph.Node) -> bool:
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # it is a leaf whose gradient `autograd.grad` returns
        return True


@contextmanager
def without_saved_tensors_hooks() -> Generator[None]:
    """Suspends the hooks of `torch.utils.checkpoint`, `save_on_cpu` and the like."""
    with ExitStack() as stack:
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield
