"""The messages between the script and its workers, and how the values in them are pickled."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import fields
from enum import IntEnum
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import cloudpickle
import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.comm.flat_ir import flattened, rebuilt
from shardir.comm.workers import held
from shardir.dialects.dist.layout import Layout
from shardir.interop.private.op_schemas import OpOverload, find_op
from shardir.interop.private.tensor_meta import Meta
from shardir.support.errors import ShardirError

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]
"""A function and its arguments, whose result takes an object's place when it is unpickled."""


class Mode(IntEnum):
    """What a command's function does, and so what its failure means."""

    READS = 0
    """It only makes new values. The script does not wait."""
    WRITES = 1
    """It changes values in place. The script does not wait."""
    ANSWERS = 2
    """It involves no other rank, and the script waits for the reply."""
    COMMUNICATES = 3
    """All ranks call it together, and the script waits for the replies."""


class Command(NamedTuple):
    """Has a worker call a function of its rank."""

    mode: int
    function: bytes
    number: int | None = None
    """With it, the worker keeps the function's results under this number."""
    attachments: Sequence[tuple[Sequence[int], torch.dtype]] = ()
    """The shapes and dtypes of the tensors that follow from GPU to GPU."""
    is_broadcast: bool = False


class Handle:
    """An object of the script's that stands for one on the workers."""

    __slots__ = ()

    def on_worker(self) -> Recipe:
        raise NotImplementedError


class ByValue(NamedTuple):
    """Has a worker's reply carry a tensor's data, where it would otherwise have a handle."""

    tensor: torch.Tensor


class CommandPickler(cloudpickle.Pickler):
    """Pickles a function for the workers.

    A handle becomes what it stands for, and the script's GPU becomes the worker's.
    With `attach`, tensors on the GPU are left in `attached`, to travel by NCCL.
    """

    def __init__(self, attach: bool) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._attach = attach
        self.attached: list[torch.Tensor] = []

    def dumps(self, function: object) -> bytes:
        self.dump(function)
        return self._file.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Handle):
            return obj.on_worker()
        if isinstance(obj, type | FunctionType):  # cloudpickle takes long to find that it is ours
            is_ours = str(obj.__module__).startswith("shardir.") and "<" not in obj.__qualname__
            return NotImplemented if is_ours else super().reducer_override(obj)
        if isinstance(obj, tuple):
            return NotImplemented
        if isinstance(obj, MethodType):
            return getattr, (obj.__self__, obj.__name__)
        if isinstance(obj, Layout):
            return _load_layout, (_dump_layout(obj),)
        if isinstance(obj, torch.Tensor):
            return self._tensor(obj)
        if isinstance(obj, OpOverload):
            return _load_op, (str(obj),)
        if isinstance(obj, torch.device) and obj.type == "cuda":
            return held.own_gpu, ()
        if isinstance(obj, ModuleOp):
            return rebuilt, (flattened(obj),)
        return NotImplemented

    def _tensor(self, tensor: torch.Tensor) -> Recipe:
        if tensor.is_meta:
            return _blank, (Meta.of(tensor),)
        if tensor.layout != torch.strided:
            return _loaded_on, (pickle.dumps(tensor.detach().cpu()), tensor.device)
        if tensor.numel() > 1 and 0 in tensor.stride():
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            if tensor[once].numel() < tensor.numel():
                return _expanded, (tensor[once], tensor.shape)
        if self._attach and tensor.is_cuda and tensor.numel():
            self.attached.append(tensor)
            return held.attachment, (len(self.attached) - 1,)
        return _by_value(tensor, tensor.device if self._attach else torch.device("cpu"))


class _ReplyPickler(pickle.Pickler):
    """Keeps the tensors of a reply on the worker, and describes them to the script."""

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and not obj.is_meta:
            return held.keep(obj), Meta.of(obj), obj.is_cuda
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ByValue):
            return _by_value(obj.tensor, torch.device("cpu"))
        if isinstance(obj, torch.Tensor):
            return _blank, (Meta.of(obj),)
        return NotImplemented


class _ReplyUnpickler(pickle.Unpickler):
    handle_for: Callable[[held.Key, Meta, bool], object]

    def persistent_load(self, pid: Any) -> object:
        return self.handle_for(*pid)


def dump_reply(reply: object) -> bytes:
    file = io.BytesIO()
    _ReplyPickler(file, pickle.HIGHEST_PROTOCOL).dump(reply)
    return file.getvalue()


def load_reply(message: bytearray, handle_for: Callable[[held.Key, Meta, bool], object]) -> Any:
    """Returns a reply, with `handle_for(key, meta, is_on_gpu)` in the place of each tensor."""
    unpickler = _ReplyUnpickler(io.BytesIO(message))
    unpickler.handle_for = handle_for
    return unpickler.load()


def _by_value(tensor: torch.Tensor, device: torch.device) -> Recipe:
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return _from_bytes, (data, tuple(tensor.shape), tensor.dtype, device)


def _from_bytes(
    data: bytearray, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    return tensor.copy_(torch.frombuffer(data, dtype=dtype).view(shape)) if data else tensor


def _blank(meta: Meta) -> torch.Tensor:
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="meta")


def _expanded(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return tensor.expand(shape)


def _loaded_on(data: bytes, device: torch.device) -> torch.Tensor:
    return pickle.loads(data).to(device)


@lru_cache(maxsize=4096)
def _dump_layout(layout: Layout) -> bytes:
    # Only the fields: the hash that a layout has cached is wrong in another process.
    return pickle.dumps([getattr(layout, field.name) for field in fields(layout)])


@lru_cache(maxsize=4096)
def _load_layout(data: bytes) -> Layout:
    return Layout(*pickle.loads(data))


@lru_cache(maxsize=4096)
def _load_op(name: str) -> OpOverload:
    if (op := find_op(name)) is None:
        raise ShardirError(f"the worker does not know the op {name}")
    return op
