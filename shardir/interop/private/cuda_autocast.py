"""CUDA's autocast, for traced tensors, which look like CPU tensors.

The two devices have different policies: only CUDA runs `softmax` and `layer_norm` in fp32, for one. Autocast works in
the dispatcher, also on the ops that a composite op calls, so a trace replaces the CPU's autocast kernels. Each new one
calls CUDA's own kernel on fake tensors, and then makes the same casts.
"""

import threading
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.amp import autocast_mode
from torch.library import _scoped_library
from torch.utils._pytree import tree_map_only

from shardir.interop.autocast import AutocastState
from shardir.interop.private.tracing import Interceptor, OpOverload, find_op, untraced

_C: Any = torch._C
_CPU_KEY = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_BOTH_KEYS = _CPU_KEY.add(_C.DispatchKey.AutocastCUDA)


@contextmanager
def autocasting_as_cuda() -> Generator[None]:
    """Inside, this thread has one autocast state, which starts as CUDA's, and CPU tensors follow CUDA's policy.

    The model may name that state "cuda", or `x.device.type`, which says "cpu".
    """
    thread = threading.get_ident()

    def on_this_thread(here: Callable[..., Any], elsewhere: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (here if threading.get_ident() == thread else elsewhere)(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(AutocastState.current("cuda")._replace(device_type="cpu").applied())
        for owner, name, replacement in _REPLACED:
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, on_this_thread(partial(replacement, original), original))
        library = stack.enter_context(_scoped_library("aten", "IMPL"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for op, (cpu, cuda) in _kernels().items():
                library.impl(op, on_this_thread(cuda, cpu), "AutocastCPU", with_keyset=True)
        yield


def _set_both(set_one: Callable[..., None], *args: Any) -> None:
    """Torch's setters take a value, after a device type that is "cuda" by default."""
    if len(args) == 2 and args[0] not in ("cpu", "cuda"):
        return set_one(*args)
    for device_type in ("cpu", "cuda"):
        set_one(device_type, args[-1])


def _cast_inputs(cast: Callable[..., Any], value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """`custom_fwd(cast_inputs=...)` casts only the tensors that are on the device that it names."""
    value = cast(value, device_type, dtype)
    return cast(value, "cpu", dtype) if device_type == "cuda" else value


_REPLACED = (
    (torch, "set_autocast_enabled", _set_both),
    (torch, "set_autocast_dtype", _set_both),
    (autocast_mode, "_cast", _cast_inputs),
)


@cache
def _kernels() -> dict[OpOverload, tuple[Callable[..., Any], Callable[..., Any]]]:
    """For each op that either device casts for, a kernel with the CPU's policy and one with CUDA's."""
    on_cpu, on_cuda = _ops_with_kernel("AutocastCPU"), _ops_with_kernel("AutocastCUDA")
    return {
        op: (
            torch.library.get_kernel(op, "AutocastCPU").call_boxed if op in on_cpu else partial(_pass_on, op),
            partial(_cast_as_cuda if op in on_cuda else _pass_on, op),
        )
        for op in on_cpu | on_cuda
    }


def _ops_with_kernel(key: str) -> set[OpOverload]:
    names = (name for name in _C._dispatch_get_registrations_for_dispatch_key(key) if name.startswith("aten::"))
    return set(filter(None, (find_op(name.replace("::", ".")) for name in names)))


def _pass_on(op: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return op.redispatch(keys - _CPU_KEY, *args, **kwargs)


def _cast_as_cuda(op: OpOverload, _keys: Any, *args: Any, **kwargs: Any) -> Any:
    sources: dict[torch.Tensor, torch.Tensor] = {}
    called, *arguments = _probe(op, args, kwargs, sources)
    with _C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
        args, kwargs = tree_map_only(FakeTensor, lambda fake: sources[fake].to(fake.dtype), arguments)
        return called(*args, **kwargs)


class _Redispatched(Exception):
    """Ends a probe, with the op that autocast went on to call and its arguments."""


def _probe(op: OpOverload, args: Any, kwargs: Any, sources: dict[torch.Tensor, torch.Tensor]) -> tuple[Any, ...]:
    """The call that CUDA's autocast turns this one into. `sources` gets the tensor that each fake one stands for."""

    def fake(source: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        meta = torch.empty((), dtype=dtype or source.dtype, device="meta")
        made = FakeTensor(_fake_mode(), meta, torch.device("cuda"))
        sources[made] = source
        return made

    def handle(called: OpOverload, args: Any, kwargs: Any) -> Any:
        if called is torch.ops.aten.to.dtype:
            return fake(sources[args[0]], args[1])
        if called is torch.ops.prim.device.default:
            return args[0].fake_device
        raise _Redispatched(called, args, kwargs)

    # Without autograd, composite ops arrive whole.
    with untraced(), torch.inference_mode():
        args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        try:
            with Interceptor(handle):
                op(*args, **kwargs)
        except _Redispatched as call:
            return call.args
    raise AssertionError(f"autocast did not call {op}")


@cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode()
