"""Copies between a device and its host, on a stream for each way, beside the device's own work.

Each function starts a copy, and returns one that waits for it and gives the result. Waiting only
orders the streams: the host goes on. On a CPU, each is a plain copy.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardir.interop.host_tensor import HostTensor

Pending = Callable[[], list[Tensor]]


def fetch(source: Tensor) -> Pending:
    """Starts copying a tensor from the host. One that lies on the device after all is cloned."""
    if not isinstance(source, HostTensor):
        return _done(source.clone())
    target = torch.empty_like(source.host, device=source.device)
    source.last_read, wait = _start(target, source.host, source.device, "fetch")
    return lambda: wait(target)


def offload(source: Tensor, into: Tensor | None = None) -> Pending:
    """Starts copying a tensor to the host: into a state's tensor, or else into new memory."""
    if source.is_cpu or isinstance(source, HostTensor):
        return _done(source.clone() if into is None else into.copy_(source))
    target = HostTensor.like(source) if into is None else into
    if not isinstance(target, HostTensor):
        return _done(target.copy_(source))
    _, wait = _start(target.host, source, source.device, "offload", after=target.last_read)
    return lambda: wait(target)


def _done(result: Tensor) -> Pending:
    return lambda: [result]


def _start(
    target: Tensor, source: Tensor, device: torch.device, way: str, after: Any = None
) -> tuple[Any, Callable[[Tensor], list[Tensor]]]:
    """Queues a copy behind the device's work so far. Returns its event, and a function that waits.

    That function keeps both tensors alive, so that the allocator cannot hand their memory out
    while the copy runs.
    """
    stream = _stream(device, way)
    stream.wait_stream(torch.cuda.current_stream(device))
    if after is not None:
        stream.wait_event(after)
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    done = stream.record_event()
    held = [target, source]

    def wait(result: Tensor) -> list[Tensor]:
        torch.cuda.current_stream(device).wait_event(done)
        held.clear()
        return [result]

    return done, wait


@cache
def _stream(device: torch.device, way: str) -> Any:
    return torch.cuda.Stream(device)
