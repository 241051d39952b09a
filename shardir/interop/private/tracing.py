"""The private torch APIs with which a model is recorded: the dispatch mode, and its tensors."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.distributions import Distribution
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

from shardir.interop.assumptions import is_symbolic_trace
from shardir.interop.private.patching import replacing, required
from shardir.interop.private.tensor_meta import Meta

T = TypeVar("T", bound=torch.Tensor)
_torch: Any = torch
_C: Any = torch._C

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that acts only in `__torch_dispatch__`."""
_NO_ADDRESS = (
    "Cannot access data pointer of Tensor",
    "data is not allocated yet",
    "invalid python storage",
)
own_storage: Callable[[torch.Tensor], torch.UntypedStorage] = _C.TensorBase.untyped_storage
"""A tensor's storage, whatever its class has made of `untyped_storage`."""
untraced = _disable_current_modes
"""In this block, ops run for real, and no dispatch mode sees them."""


class Interceptor(TorchDispatchMode):
    """Hands every ATen call, below autograd, to a function."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(holds_tensors, types)):
            return NotImplemented  # the wrapper's own ops then come here
        # The guards follow the model's code with a trace function, which would slow the handler.
        trace_function = sys.gettrace()
        sys.settrace(None)
        try:
            return self.handle(func, args, kwargs or {})
        finally:
            sys.settrace(trace_function)


class Observer(TorchDispatchMode):
    """Shows the results of every ATen call, below autograd, to a function."""

    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        self.see(results)
        return results


def unobserved() -> AbstractContextManager[object]:
    """Returns a context in which an `Observer` sees no ops. Modes outside it, as a profiler's, do."""
    modes = _get_current_dispatch_mode_stack()
    return _pop_mode_temporarily() if modes and isinstance(modes[-1], Observer) else untraced()


def is_recording() -> bool:
    """Returns whether this thread's ops go to an `Interceptor`, as in a trace or `lazy_init`."""
    return any(isinstance(mode, Interceptor) for mode in _get_current_dispatch_mode_stack())


def wrapper_tensor(
    cls: type[T], meta: Meta, device: torch.device, sharing: torch.Tensor | None = None
) -> T:
    """Returns a tensor with no data. Its storage is only an identity: a new one, or `sharing`'s."""
    make: Any = torch.Tensor._make_wrapper_subclass
    if is_symbolic_trace():
        shape, stride, offset = meta.for_torch()
    else:
        shape, stride, offset, _ = meta
    tensor = make(
        cls, shape, strides=stride, storage_offset=offset, dtype=meta.dtype, device=device
    )
    if sharing is not None:
        _torch._functionalize_unsafe_set(tensor, sharing)
    return tensor


def forbid_raw_access(tensor: torch.Tensor) -> None:
    """Makes C++ code that asks for a wrapper's address raise, where it would get a null pointer."""
    _C._set_throw_on_mutable_data_ptr(tensor)


def is_raw_access(error: Exception) -> bool:
    """Returns whether torch raised this since code asked for the address of a tensor with none."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_ADDRESS)


def repoint(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a wrapper tensor the storage and the geometry of another."""
    with no_dispatch():
        _torch._functionalize_unsafe_set(tensor, like)
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


@contextmanager
def traceable() -> Generator[None]:
    """Sets torch's switches for a trace.

    Autograd stays on this thread, and replays views by their own ops and not by `as_strided`. Torch
    takes no kernel that only the CPU has, and distributions do not check their arguments' values.
    """
    switches = [
        (torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled(), False),
        (_C._set_mkldnn_enabled, _C._get_mkldnn_enabled(), False),
        (Distribution.set_default_validate_args, Distribution._validate_args, False),
    ]
    with (
        ExitStack() as stack,
        torch.autograd.set_multithreading_enabled(False),
        _force_original_view_tracking(True),
    ):
        for switch, before, during in switches:
            stack.callback(switch, before)
            switch(during)
        yield


@contextmanager
def replacing_trunc_normal(replacement: Callable[..., torch.Tensor]) -> Generator[None]:
    """Sends `nn.init.trunc_normal_` to `replacement`, with the original as the first argument.

    No public hook serves: unlike `normal_` and `uniform_`, it ignores `__torch_function__`. Its
    private helper is patched, since models import the public function by name.
    """
    name = "_no_grad_trunc_normal_"
    original = required(torch.nn.init, name)
    with replacing(torch.nn.init, name, partial(replacement, original)):
        yield


@contextmanager
def replacing_cond(replacement: Callable[..., Any]) -> Generator[None]:
    """Sends `torch.cond`, and the op that an exported graph has for it, to `replacement`.

    No public hook serves: `torch.cond` hands its branches to dynamo, which a dispatch mode turns off
    for them for good. Its code is swapped, since models import the function by name.
    """
    code = torch.cond.__code__
    torch.cond.__code__ = _call_cond_op.__code__
    try:
        with _replacing_cond_op(replacement):
            yield
    finally:
        torch.cond.__code__ = code


@contextmanager
def replacing_dynamo_in_cond(replacement: Callable[..., Any]) -> Generator[None]:
    """Does `replacing_cond` for calls that really run, and leaves `torch.cond`'s own code alone.

    It replaces only the helper through which that goes to dynamo, so a model without a condition
    meets no patch. An older torch has no such helper.
    """

    def call(function: Any, args: Sequence[Any], *others: Any) -> Any:
        is_cond = function.__name__ == "_cond_op_wrapper"
        return replacement(*args) if is_cond else compile_and_call(function, args, *others)

    utils = sys.modules["torch._higher_order_ops.utils"]
    compile_and_call: Any = getattr(utils, "_hop_compile_and_call", None)
    if compile_and_call is None:
        with replacing_cond(replacement):
            yield
    else:
        with replacing(utils, "_hop_compile_and_call", call), _replacing_cond_op(replacement):
            yield


def _replacing_cond_op(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    kind = type(required(torch.ops.higher_order, "cond"))
    return replacing(kind, "__call__", lambda _, *args: replacement(*args))


def _call_cond_op(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """Lends its code to `torch.cond`, among whose globals it then runs."""
    return torch.ops.higher_order.cond(pred, true_fn, false_fn, operands)


def newest_autograd_node() -> int:
    """Returns the sequence number of the last node that autograd has made on this thread."""
    return _C._autograd._get_sequence_nr() - 1


def number_of(node: Any) -> int:
    """Returns an autograd node's sequence number. That of a leaf's node is larger than any other."""
    return node._sequence_nr()


def running_autograd_node() -> int | None:
    """Returns the sequence number of the node whose backward is running, if one is."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a module's own parameters and buffers, as the dicts that it reads them from."""
    return module._parameters, module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Returns whether a buffer is a part of the module's `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain CPU tensor with the values of any tensor, which may be sharded.

    It may share the tensor's memory.
    """
    with untraced():
        return getattr(tensor, "full_tensor", tensor.detach)().cpu()


def is_foreign_subclass(tensor: torch.Tensor) -> bool:
    """Returns whether another library, such as DTensor, decides what ops on this tensor do."""
    kind: Any = type(tensor)
    has_handler = kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl
    return has_handler and not kind.__module__.startswith("shardir.")


def holds_tensors(cls: type) -> bool:
    """Returns whether a class wraps plain tensors, and turns each op into ops on those.

    torchao's quantized tensors do. torch's own wrappers, such as DTensor, do not count.
    """
    return hasattr(cls, "__tensor_flatten__") and not cls.__module__.startswith("torch.")


def mark_as_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for a tensor of a subclass."""
    tensor._is_param = True
