"""`HostTensor`: a GPU's tensor whose data rests in the pinned memory of the host.

A program copies such a tensor in and out by itself. Any other code, such as a checkpoint, an
optimizer or the user's loop, may take it for an ordinary one: each op borrows the device for its
operands. The host's own cores never touch the data, so all accesses are in the order of the stream.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.interop.private.subclasses import wrapper
from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.tracing import NO_TORCH_FUNCTION
from shardir.support.errors import ShardirError

_STAY_ON_HOST = ("add", "clone", "empty_like", "full_like", "ones_like", "zeros_like")
"""The ops that make an optimizer's state, and that with which autograd sums two calls' gradients."""
_BY_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")


class HostTensor(Tensor):
    """Says that it is on `device`, and has its values in `host`."""

    __torch_function__ = NO_TORCH_FUNCTION

    host: Tensor
    last_read: Any = None
    """The event after the latest copy on another stream that reads `host`."""

    @staticmethod
    def over(host: Tensor, device: torch.device) -> HostTensor:
        tensor = wrapper(HostTensor, Meta.of(host), device)
        tensor.host = host
        return tensor

    @staticmethod
    def like(tensor: Tensor) -> HostTensor:
        """Returns a new one with the shape, the strides and the device of an ordinary tensor."""
        return HostTensor.over(
            torch.empty_like(tensor, device="cpu", pin_memory=True), tensor.device
        )

    def __repr__(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        return f"HostTensor({on_device(self)!r})"

    @classmethod
    def __torch_dispatch__(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(op)
        first = args[0] if args else None
        if schema.is_view and isinstance(first, HostTensor):
            views = op(first.host, *args[1:], **kwargs)
            return _mapped(lambda view: HostTensor.over(view, first.device), views)
        if schema.name == "copy_" and isinstance(first, HostTensor):
            return _write(first, on_device(args[1]).to(first.device, first.dtype))
        if schema.name in _STAY_ON_HOST and isinstance(first, HostTensor):
            made = _run_on_device(op, args, kwargs)
            return (
                to_host(made) if (made.device, made.shape) == (first.device, first.shape) else made
            )
        if op.namespace == "c10d":  # it would still run when its operands are written back
            raise ShardirError(f"{schema.name} got a tensor that is offloaded to the host")
        if schema.name.startswith(_BY_TENSOR) and isinstance(first, list) and len(first) > 1:
            parts = [op(*each, **kwargs) for each in _one_by_one(args)]
            return None if parts[0] is None else [tensor for part in parts for tensor in part]
        if schema.name.startswith("_foreach_") and isinstance(first, list):
            return _mapped(_resting, _run_on_device(op, args, kwargs))
        return _run_on_device(op, args, kwargs)


def on_device(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor with the same values: a copy for a `HostTensor`, or else itself."""
    if not isinstance(tensor, HostTensor):
        return tensor
    if not tensor.host.is_contiguous():
        _settle(tensor.device)
    return tensor.host.to(tensor.device, non_blocking=True, copy=True)


def to_host(tensor: Tensor) -> Tensor:
    """Returns a copy of a tensor that rests on the host. For a CPU's, that is an ordinary copy."""
    if tensor.is_cpu:
        return tensor.clone()
    tensor = on_device(tensor)
    return _write(HostTensor.like(tensor), tensor)


def _resting(result: Tensor) -> Tensor:
    """Returns a result of a `foreach` op. Those of all tensors would not fit the device together."""
    return to_host(result) if result.ndim and not isinstance(result, HostTensor) else result


def _write(target: HostTensor, value: Tensor) -> HostTensor:
    is_direct = target.host.is_contiguous()  # or else torch scatters the values on the host
    if not is_direct:
        _settle(target.device)
    target.host.copy_(value, non_blocking=is_direct)
    return target


def _settle(device: torch.device) -> None:
    """Waits for the copies that are queued, before the host's cores touch their memory."""
    torch.cuda.current_stream(device).synchronize()


def _run_on_device(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs an op on copies of its operands, and writes back those that it changes."""
    copies: dict[int, tuple[HostTensor, Tensor]] = {}

    def copy_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, HostTensor) and id(tensor) not in copies:
            copies[id(tensor)] = tensor, on_device(tensor)
        return copies[id(tensor)][1] if id(tensor) in copies else tensor

    results = op(*_mapped(copy_of, args), **{key: _mapped(copy_of, x) for key, x in kwargs.items()})
    for index, argument in enumerate(schema_of(op).arguments):
        if argument.written:
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            _mapped(lambda x: _write(*copies[id(x)]) if id(x) in copies else x, given)
    originals = {id(copy): tensor for tensor, copy in copies.values()}
    return _mapped(lambda result: originals.get(id(result), result), results)


def _one_by_one(args: Sequence[Any]) -> Iterator[list[Any]]:
    """Yields the arguments of a `foreach` op for each tensor, so that one at a time is fetched."""
    count = len(args[0])
    for index in range(count):
        yield [x[index : index + 1] if isinstance(x, list) and len(x) == count else x for x in args]


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value
