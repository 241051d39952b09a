"""Which device a traced tensor says that it is on.

The model's Python sees the step's device, and the host where it asks for that. The tape holds no
device: its program runs wholly on the step's, and is the same on every rank.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardir.frontend.tracing.tape import aten, flat, substitute
from shardir.interop.private.op_schemas import OpOverload
from shardir.interop.private.portable_ops import portable_ops

HOST = torch.device("cpu")
ABOUT_MEMORY: dict[OpOverload, Callable[[torch.Tensor], Any]] = {
    aten._pin_memory.default: torch.clone,
    aten.is_pinned.default: lambda _: False,
    aten.record_stream.default: lambda _: None,
}
"""What to do in place of the ops that only manage memory, which a program does itself."""


def device_of_results(
    step: torch.device, args: Sequence[Any], kwargs: dict[str, Any]
) -> torch.device:
    """Returns the device that a call names, or else that of its operands: `step` or the host.

    Unlike eager PyTorch, it accepts operands on both. A model that was built on the host may keep
    tensors there.
    """
    if step == HOST:
        return HOST
    items = flat([*args, *kwargs.values()])
    named = [item for item in items if isinstance(item, torch.device)]
    devices = named or [item.device for item in items if isinstance(item, torch.Tensor)]
    return step if any(device.type == step.type for device in devices) else HOST


def without_devices(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the arguments as a tape holds them, where every device is the host."""
    if op.namespace != "aten":
        return substitute([args, kwargs], torch.device, lambda _: HOST)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": HOST}
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
    return args, kwargs


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Returns the GPU that the first of these is on, or else the host."""
    return next((tensor.device for tensor in tensors if tensor.is_cuda), HOST)


@contextmanager
def tracing_on(device: torch.device) -> Generator[None]:
    """Makes `device` the current one, and leaves its generator and the host's as they were."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[] if device == HOST else [device]))
        if device != HOST:
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(portable_ops())
        # Autocast keeps its casts of weights until the outermost block ends. None may enter a
        # trace, or outlive one.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield
