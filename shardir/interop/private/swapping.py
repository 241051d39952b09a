"""Giving a user's tensor other contents, while it stays the same object with all that torch has attached to it.

This is the one list of that state: the gradient, hooks on the tensor and on its accumulator, the version counter, and
graphs that await their backward pass. Attributes stay by themselves. No public function does this for a tensor that
changes its class: `torch.utils.swap_tensors` exchanges that state too, and refuses a tensor that a graph points to.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from shardir.interop.private.modules import TENSOR_HOOKS
from shardir.interop.private.tracing import own_storage

_C: Any = torch._C


def become(tensor: Any, other: Any) -> torch.Tensor:
    """Gives `tensor` the class and the contents of `other`. Returns a tensor with the contents that it had."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if other.is_leaf:
        other.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    _C._swap_tensor_impl(tensor, other)
    old_class = type(tensor)
    tensor.__class__ = type(other)
    other.__class__ = old_class
    if is_parameter:
        tensor._is_param = True
    _carry_over(other, tensor)
    return other


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, as torch does it for two tensors of one class. That keeps all of the state above."""
    assign = _C.TensorBase.data.__set__
    if tensor.requires_grad and tensor.shape != data.shape:
        # An accumulator remembers the shape, and torch makes a new one only for another dtype or device.
        assign(
            tensor,
            torch.empty(0, dtype=torch.float32 if tensor.dtype != torch.float32 else torch.float64),
        )
    assign(tensor, data)


def share_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether a write to one counts as a write to the other: so for `detach()` and views, but not for `.data`."""
    if first.is_inference() or second.is_inference():
        return False
    before = second._version
    with torch.autograd._unsafe_preserve_version_counter(first):  # pyright: ignore[reportPrivateImportUsage]
        torch.autograd.graph.increment_version(first)
        return second._version != before


def memory_id(tensor: torch.Tensor) -> int:
    """Equal for tensors with one storage."""
    return own_storage(tensor)._cdata


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor uses this one's storage."""
    storage = own_storage(tensor)  # which is a user as well
    return _C._storage_Use_Count(storage._cdata) > 2


def is_held_by_torch(tensor: Any) -> bool:
    """Whether C++ refers to the tensor, as a view's base, a gradient or a part of a graph. `become` leaves those."""
    return tensor._use_count() > 1


def _carry_over(old: Any, new: Any) -> None:
    for name in TENSOR_HOOKS:
        if (hooks := getattr(new, name)) is not None:
            setattr(new, name, hooks)  # the dict has stayed, and the setter tells autograd
    if not old.is_inference():
        _C._autograd._unsafe_set_version_counter((new,), (old._version,))
    if not (old.is_leaf and new.is_leaf):
        return
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if old.grad is not None:
        new.grad = old.grad.to(new.device)
        old.grad = None
    if old.requires_grad and is_held_by_torch(old):
        _carry_over_accumulator(old, new)
        _forward_gradients(old, new)


def _carry_over_accumulator(old: torch.Tensor, new: torch.Tensor) -> None:
    """Hooks on the node that accumulates a gradient last as long as the user holds that node."""
    before: Any = get_gradient_edge(old).node
    after: Any = get_gradient_edge(new).node
    before.metadata["successor"] = after
    after.register_prehook(partial(_run_hooks, _hooks_added_by(before.register_prehook)))
    after.register_hook(partial(_run_hooks, _hooks_added_by(before.register_hook)))
    for nodes in filter(None, map(_nodes_awaited_by, (new._backward_hooks or {}).values())):
        nodes[:] = [after if node is before else node for node in nodes]


def _hooks_added_by(register: Callable[..., Any]) -> dict[int, Callable[..., Any]]:
    """The dict of a node's hooks. Only a handle leads to it."""
    with register(print) as handle:
        return handle.hooks_dict_ref()


def _run_hooks(hooks: dict[int, Callable[..., Any]], gradients: Any, *others: Any) -> Any:
    for hook in list(hooks.values()):
        changed = hook(gradients, *others)
        gradients = gradients if changed is None else changed
    return gradients


def _nodes_awaited_by(hook: Any) -> list[Any] | None:
    """A hook of `register_multi_grad_hook` counts the accumulators of its tensors, which it has in its closure."""
    if getattr(hook, "__module__", None) != "torch.autograd.graph":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["grad_fns"].cell_contents if "grad_fns" in cells else None


def _forward_gradients(old: Any, new: torch.Tensor) -> None:
    """A graph from before the swap still ends in the old contents, so what arrives there is passed on."""

    def pass_on(tensor: Any) -> None:
        gradient = tensor.grad.to(new.device)
        tensor.grad = None
        torch.autograd.backward(new, gradient)

    for name in TENSOR_HOOKS:
        setattr(old, name, OrderedDict())
    old.register_post_accumulate_grad_hook(pass_on)
