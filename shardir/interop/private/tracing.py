"""Every private torch API that the front end leans on."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.distributions import Distribution
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)

from shardir.dialects.sizes import estimate, is_static
from shardir.interop.assumptions import is_symbolic_trace
from shardir.interop.private.sym_nodes import from_torch, to_torch
from shardir.support.caches import clear_with_shape_caches, shape_cache

__all__ = ["OpOverload"]

T = TypeVar("T", bound=torch.Tensor)
_C: Any = torch._C

VALUE_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
_NO_ADDRESS = (
    "Cannot access data pointer of Tensor",
    "data is not allocated yet",
    "invalid python storage",
)
own_storage: Callable[[torch.Tensor], torch.UntypedStorage] = _C.TensorBase.untyped_storage
"""A tensor's storage, whatever its class has made of `untyped_storage`."""
untraced = _disable_current_modes
python_dispatcher = enable_python_dispatcher
"""Inside, ops take their Python implementations, which can all handle symbolic sizes. Some of those in C++ cannot."""


class Meta(NamedTuple):
    """How a tensor lies in its storage."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Meta":
        if not tensor._has_symbolic_sizes_strides:  # pyright: ignore[reportAttributeAccessIssue]
            return Meta(
                tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype
            )
        shape, stride = (
            tuple(map(from_torch, tensor.shape)),
            tuple(map(from_torch, tensor.stride())),
        )
        return Meta(shape, stride, from_torch(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor, dtype: torch.dtype) -> "Meta":
        """With no gaps or overlaps, and with the dims in the same order in memory."""
        if tensor.is_contiguous():
            return Meta.dense(tuple(tensor.shape), dtype)
        return Meta.of(
            torch.empty_like(
                torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), dtype=dtype
            )
        )

    @staticmethod
    @shape_cache
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "Meta":
        strides = (
            math.prod(size for size in shape[dim + 1 :] if size != 0) for dim in range(len(shape))
        )
        return Meta(shape, tuple(strides), 0, dtype)

    @property
    def is_static(self) -> bool:
        return is_static((*self.shape, *self.stride, self.offset))

    @property
    def order(self) -> list[int]:
        """The dims, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -estimate(self.stride[dim]))

    def resized(self, shape: tuple[int, ...]) -> "Meta":
        """With no gaps, and with the dims in the same order in memory."""
        order = self.order
        packed = Meta.dense(tuple(shape[dim] for dim in order), self.dtype)
        return Meta(
            shape,
            tuple(packed.stride[order.index(dim)] for dim in range(len(shape))),
            0,
            self.dtype,
        )

    def for_torch(self) -> tuple[list[Any], list[Any], Any]:
        """The shape, the strides and the offset, with a `SymInt` for each symbolic one."""
        return (
            list(map(to_torch, self.shape)),
            list(map(to_torch, self.stride)),
            to_torch(self.offset),
        )

    def zeros(self, device: str) -> torch.Tensor:
        spans = (
            (size - 1) * step
            for size, step in zip(self.shape, self.stride, strict=True)
            if size != 0
        )
        count = to_torch(self.offset + sum(spans) + 1)
        make = torch.empty if device == "meta" else torch.zeros
        return make(count, dtype=self.dtype, device=device).as_strided(*self.for_torch())


class Argument(NamedTuple):
    name: str
    type: str
    """As the schema spells it, without `Optional`: `Tensor`, `List[int]`, `ScalarType`."""
    default: Any
    required: bool
    keyword: bool
    written: bool


class Schema(NamedTuple):
    name: str
    """The packet, with its namespace unless that is `aten`."""
    overload: str
    arguments: tuple[Argument, ...]
    returns: tuple[str, ...]
    is_view: bool
    is_random: bool
    mutates: bool


@cache
def schema_of(op: OpOverload) -> Schema:
    schema: Any = op._schema
    arguments = tuple(
        Argument(
            a.name,
            str(
                a.real_type.getElementType()
                if a.real_type.kind() == "OptionalType"
                else a.real_type
            ),
            a.default_value,
            not a.has_default_value(),
            a.kwarg_only,
            bool(a.alias_info and a.alias_info.is_write),
        )
        for a in schema.arguments
    )
    name, returns = (
        schema.name.replace("::", ".").removeprefix("aten."),
        tuple(str(r.type) for r in schema.returns),
    )
    # Attention kernels carry the tag for their dropout, which the CPU kernel does not have.
    random = torch.Tag.nondeterministic_seeded in op.tags and not name.endswith("for_cpu")
    return Schema(
        name,
        schema.overload_name or "default",
        arguments,
        returns,
        op.is_view,
        random,
        schema.is_mutable,
    )


def find_op(qualified: str) -> OpOverload | None:
    """The op called `namespace.name` or `namespace.name.overload`, if torch's dispatcher has one."""
    namespace, name, overload, *rest = [*qualified.split("."), "", ""]
    overload = "" if overload == "default" else overload
    try:
        _C._get_schema(f"{namespace}::{name}", overload)
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (RuntimeError, AttributeError, ValueError):
        return None
    return op if isinstance(op, OpOverload) and not any(rest) else None


def overloads_of(op: OpOverload) -> list[OpOverload]:
    """Those of the same name that the dispatcher has, itself included."""
    packet = op.overloadpacket
    found = (
        find_op(f"{op.namespace}.{packet.__name__}.{overload}") for overload in packet.overloads()
    )
    return [overload for overload in found if overload is not None]


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the op by other ops, and gives it no kernel."""
    name, has_kernel = op.name(), _C._dispatch_has_kernel_for_dispatch_key
    return (
        _C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


class Interceptor(TorchDispatchMode):
    """Hands every ATen call, below autograd, to a function."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace_function = sys.gettrace()
        sys.settrace(
            None
        )  # the guards follow the model's code with one, which would slow all of this down
        try:
            return self.handle(func, args, kwargs or {})
        finally:
            sys.settrace(trace_function)


def is_recording() -> bool:
    return any(isinstance(mode, Interceptor) for mode in _get_current_dispatch_mode_stack())


def wrapper_tensor(
    cls: type[T], meta: Meta, device: torch.device, sharing: torch.Tensor | None = None
) -> T:
    """Returns a tensor with no data, whose storage is only an identity."""
    make: Any = torch.Tensor._make_wrapper_subclass
    shape, stride, offset = meta.for_torch() if is_symbolic_trace() else meta[:3]
    tensor = make(
        cls, shape, strides=stride, storage_offset=offset, dtype=meta.dtype, device=device
    )
    if sharing is not None:
        torch._functionalize_unsafe_set(tensor, sharing)  # pyright: ignore[reportPrivateImportUsage]
    return tensor


def forbid_raw_access(tensor: torch.Tensor) -> None:
    """Makes C++ code that asks for a wrapper tensor's address raise, where it would get a null pointer."""
    _C._set_throw_on_mutable_data_ptr(tensor)


def is_raw_access(error: Exception) -> bool:
    """Whether torch raised this because code asked for the address of a tensor that has no memory."""
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_ADDRESS)


def repoint(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a wrapper tensor the storage and the geometry of another."""
    with no_dispatch():
        torch._functionalize_unsafe_set(tensor, like)  # pyright: ignore[reportPrivateImportUsage]
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def check(condition: bool, message: str) -> None:
    """Raises a `RuntimeError` unless a condition on sizes holds, as torch's own shape functions do."""
    torch._check(condition, lambda: message)  # pyright: ignore[reportPrivateImportUsage]


@contextmanager
def faking(*, symbolic: bool = False) -> Generator[None]:
    """Ops on `fake` tensors infer shapes. One that fails raises, and need not log a traceback as well."""
    was_disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with untraced(), _fake_mode(symbolic), _with_symbols() if symbolic else nullcontext():
            yield
    finally:
        fake_tensor.log.disabled = was_disabled


@contextmanager
def _with_symbols() -> Generator[None]:
    """A convolution would choose NNPACK from a batch size of 16 on, and so add a guard that changes nothing."""
    with python_dispatcher(), torch.backends.nnpack.flags(enabled=False):
        yield


@cache
def _fake_mode(symbolic: bool) -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=True)
    mode.cache_enabled = mode.cache_enabled and not symbolic  # its keys hold SymPy expressions
    clear_with_shape_caches(mode.cache_clear)
    return mode


@shape_cache
def fake(meta: Meta) -> torch.Tensor:
    return new_fake(meta, symbolic=False)


def new_fake(meta: Meta, *, symbolic: bool, device: str = "cpu") -> torch.Tensor:
    """A tensor with symbols remembers decisions, such as whether it is contiguous, so no two traces may share one."""
    with untraced():
        return fake_tensor.FakeTensor(
            _fake_mode(symbolic), meta.zeros("meta"), torch.device(device)
        )


@contextmanager
def traceable() -> Generator[None]:
    """Keeps autograd on this thread and off `as_strided`, and torch off CPU-only kernels and checks of values."""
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
    """`replacement` gets the original first, then its arguments."""
    init: Any = torch.nn.init
    original = init._no_grad_trunc_normal_
    init._no_grad_trunc_normal_ = lambda *args, **kwargs: replacement(original, *args, **kwargs)
    try:
        yield
    finally:
        init._no_grad_trunc_normal_ = original


def newest_autograd_node() -> int:
    return _C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, as the dicts that it reads them from."""
    return module._parameters, module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def gradient_hooks(tensor: torch.Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()


def has_step_hooks(optimizer: Any) -> bool:
    """Whether code of the user's runs around `optimizer.step()`."""
    module: Any = sys.modules["torch.optim.optimizer"]
    shared = (
        *module._global_optimizer_pre_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    )
    has_shared = any(
        not getattr(hook, "__module__", "").startswith(("shardir.", "torch.")) for hook in shared
    )
    return has_shared or bool(
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def has_accumulation_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """A plain CPU tensor with the values of any tensor, which may be sharded. It may share the tensor's memory."""
    with untraced():
        return getattr(tensor, "full_tensor", tensor.detach)().cpu()


def is_foreign_subclass(tensor: torch.Tensor) -> bool:
    """Whether another library, such as DTensor, decides what ops on this tensor do."""
    kind: Any = type(tensor)
    return (
        kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl
        and not kind.__module__.startswith("shardir.")
    )


def mark_as_parameter(tensor: Any) -> None:
    tensor._is_param = True
