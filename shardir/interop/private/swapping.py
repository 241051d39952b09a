"""Giving a user's tensor other contents, while it stays the same object.

All that torch has attached to it stays too, and this is the one list of that state: the gradient,
hooks on the tensor and on its accumulator, the version counter, and graphs that await their
backward pass. Attributes stay by themselves.

No public function does this for a tensor that changes its class: `torch.utils.swap_tensors`
exchanges that state too, and refuses a tensor that a graph points to.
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
_autograd: Any = torch.autograd


def become(tensor: Any, other: Any) -> torch.Tensor:
    """Gives `tensor` the class and the contents of `other`. Returns one with its old contents."""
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
    """Does `tensor.data = data` as torch would for two tensors of one class.

    That keeps the gradient, the hooks and the version counter.
    """
    assign = _C.TensorBase.data.__set__
    if tensor.requires_grad and tensor.shape != data.shape:
        # An accumulator remembers the shape. Only another dtype or device gets a new one.
        other_dtype = torch.float64 if tensor.dtype == torch.float32 else torch.float32
        assign(tensor, torch.empty(0, dtype=other_dtype))
    assign(tensor, data)


def share_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether a write to one tensor counts as a write to the other.

    That is so for `detach()` and views, but not for `.data`.
    """
    if first.is_inference() or second.is_inference():
        return False
    before = second._version
    with _autograd._unsafe_preserve_version_counter(first):
        torch.autograd.graph.increment_version(first)
        return second._version != before


def memory_id(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors with one storage."""
    return own_storage(tensor)._cdata


def has_aliases(tensor: torch.Tensor) -> bool:
    """Returns whether another tensor uses this one's storage."""
    storage = own_storage(tensor)  # which is a user as well
    return _C._storage_Use_Count(storage._cdata) > 2


def is_held_by_torch(tensor: Any) -> bool:
    """Returns whether C++ refers to the tensor: as a view's base, a gradient or a part of a graph.

    After `become`, such a reference still leads to the old contents.
    """
    return tensor._use_count() > 1


def _carry_over(old: Any, new: Any) -> None:
    """Moves what torch has attached to the old contents of a tensor over to its new ones."""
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
    """Has the new node that accumulates the gradient run the hooks of the old one.

    Such hooks last as long as the user holds their node, so the old node keeps the new one alive.
    """
    before: Any = get_gradient_edge(old).node
    after: Any = get_gradient_edge(new).node
    before.metadata["successor"] = after
    after.register_prehook(partial(_run_hooks, _hooks_added_by(before.register_prehook)))
    after.register_hook(partial(_run_hooks, _hooks_added_by(before.register_hook)))
    for hook in (new._backward_hooks or {}).values():
        if nodes := _nodes_awaited_by(hook):
            nodes[:] = [after if node is before else node for node in nodes]


def _hooks_added_by(register: Callable[..., Any]) -> dict[int, Callable[..., Any]]:
    """Returns the dict of a node's hooks. Only a handle leads to it, so one is made and removed."""
    with register(print) as handle:
        return handle.hooks_dict_ref()


def _run_hooks(hooks: dict[int, Callable[..., Any]], gradients: Any, *others: Any) -> Any:
    for hook in list(hooks.values()):
        changed = hook(gradients, *others)
        gradients = gradients if changed is None else changed
    return gradients


def _nodes_awaited_by(hook: Any) -> list[Any] | None:
    """Returns the accumulators that a hook of `register_multi_grad_hook` waits for.

    The list is the one in its closure. Any other hook gives None.
    """
    if getattr(hook, "__module__", None) != "torch.autograd.graph":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return cells["grad_fns"].cell_contents if "grad_fns" in cells else None


def _forward_gradients(old: Any, new: torch.Tensor) -> None:
    """Passes the gradients that reach the old contents on to the new ones.

    A graph from before the swap still ends in the old contents.
    """

    def pass_on(tensor: Any) -> None:
        gradient = tensor.grad.to(new.device)
        tensor.grad = None
        torch.autograd.backward(new, gradient)

    for name in TENSOR_HOOKS:
        setattr(old, name, OrderedDict())
    old.register_post_accumulate_grad_hook(pass_on)
