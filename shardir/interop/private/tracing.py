"""The private torch APIs with which a model is recorded: the dispatch mode, and its tensors."""

import math
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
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
from shardir.interop.private.patching import replacing, required
from shardir.interop.private.sym_nodes import from_torch, to_torch
from shardir.support.caches import clear_with_shape_caches, shape_cache

__all__ = ["OpOverload"]

T = TypeVar("T", bound=torch.Tensor)
_torch: Any = torch
_C: Any = torch._C

VALUE_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""What an op on fake tensors raises if its result, or the result's shape, depends on values."""
UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
"""What an op raises if it cannot run on fake tensors."""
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
python_dispatcher = enable_python_dispatcher
"""In this block, ops take their Python implementations. Some in C++ cannot take symbolic sizes."""


class Meta(NamedTuple):
    """How a tensor lies in its storage. Sizes that are symbolic are the IR's, and not torch's."""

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
        shape = tuple(map(from_torch, tensor.shape))
        stride = tuple(map(from_torch, tensor.stride()))
        return Meta(shape, stride, from_torch(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor, dtype: torch.dtype) -> "Meta":
        """Returns that of `torch.empty_like`: no gaps or overlaps, and the same order of dims."""
        if tensor.is_contiguous():
            return Meta.dense(tuple(tensor.shape), dtype)
        blank = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        return Meta.of(torch.empty_like(blank, dtype=dtype))

    @staticmethod
    @shape_cache
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "Meta":
        """Returns that of a contiguous tensor."""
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
        """Returns that of another shape, with no gaps, and with the dims in the same order."""
        order = self.order
        packed = Meta.dense(tuple(shape[dim] for dim in order), self.dtype)
        stride = tuple(packed.stride[order.index(dim)] for dim in range(len(shape)))
        return Meta(shape, stride, 0, self.dtype)

    def for_torch(self) -> tuple[list[Any], list[Any], Any]:
        """Returns the shape, the strides and the offset, with a `SymInt` for each symbolic one."""
        return (
            list(map(to_torch, self.shape)),
            list(map(to_torch, self.stride)),
            to_torch(self.offset),
        )

    def zeros(self, device: str) -> torch.Tensor:
        """Returns a tensor of zeros that lies in a new storage in just this way."""
        spans = (
            (size - 1) * step
            for size, step in zip(self.shape, self.stride, strict=True)
            if size != 0
        )
        count = to_torch(self.offset + sum(spans) + 1)
        make = torch.empty if device == "meta" else torch.zeros
        return make(count, dtype=self.dtype, device=device).as_strided(*self.for_torch())


class Argument(NamedTuple):
    """One argument of an op's schema."""

    name: str
    type: str
    """As the schema spells it, without `Optional`: `Tensor`, `List[int]`, `ScalarType`."""
    default: Any
    required: bool
    keyword: bool
    written: bool


class Schema(NamedTuple):
    """An op's schema and tags, as plain data that is quick to read."""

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
    name = schema.name.replace("::", ".").removeprefix("aten.")
    # Attention kernels carry the tag for their dropout, which the CPU kernel does not have.
    is_random = torch.Tag.nondeterministic_seeded in op.tags and not name.endswith("for_cpu")
    return Schema(
        name=name,
        overload=schema.overload_name or "default",
        arguments=tuple(map(_argument_from, schema.arguments)),
        returns=tuple(str(result.type) for result in schema.returns),
        is_view=op.is_view,
        is_random=is_random,
        mutates=schema.is_mutable,
    )


def _argument_from(argument: Any) -> Argument:
    type_ = argument.real_type
    if type_.kind() == "OptionalType":
        type_ = type_.getElementType()
    return Argument(
        name=argument.name,
        type=str(type_),
        default=argument.default_value,
        required=not argument.has_default_value(),
        keyword=argument.kwarg_only,
        written=bool(argument.alias_info and argument.alias_info.is_write),
    )


def find_op(qualified: str) -> OpOverload | None:
    """Returns the op `namespace.name` or `namespace.name.overload`, if the dispatcher has one."""
    namespace, name, overload, *rest = [*qualified.split("."), "", ""]
    overload = "" if overload == "default" else overload
    try:
        _C._get_schema(f"{namespace}::{name}", overload)
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    except (RuntimeError, AttributeError, ValueError):
        return None
    return op if isinstance(op, OpOverload) and not any(rest) else None


def overloads_of(op: OpOverload) -> list[OpOverload]:
    """Returns the ops of the same name that the dispatcher has, `op` included."""
    packet = op.overloadpacket
    found = (
        find_op(f"{op.namespace}.{packet.__name__}.{overload}") for overload in packet.overloads()
    )
    return [overload for overload in found if overload is not None]


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Returns torch's function that computes the op by other ops, if it has one."""
    from torch._decomp import decomposition_table

    return op.decompose if is_composite(op) else decomposition_table.get(op)


@cache
def is_composite(op: OpOverload) -> bool:
    """Returns whether torch defines the op by other ops, and gives it no kernel."""
    name = op.name()
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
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
        # The guards follow the model's code with a trace function, which would slow the handler.
        trace_function = sys.gettrace()
        sys.settrace(None)
        try:
            return self.handle(func, args, kwargs or {})
        finally:
            sys.settrace(trace_function)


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


def check(condition: bool, message: str) -> None:
    """Raises a `RuntimeError` unless a condition on sizes holds, as torch's shape functions do."""
    torch._check(condition, lambda: message)  # pyright: ignore[reportPrivateImportUsage]


@contextmanager
def faking(*, symbolic: bool = False) -> Generator[None]:
    """In this block, ops on `fake` tensors only infer shapes.

    One that fails raises, so the traceback that torch would log as well is turned off.
    """
    was_disabled = fake_tensor.log.disabled
    fake_tensor.log.disabled = True
    try:
        with untraced(), _fake_mode(symbolic), _with_symbols() if symbolic else nullcontext():
            yield
    finally:
        fake_tensor.log.disabled = was_disabled


@contextmanager
def _with_symbols() -> Generator[None]:
    """Sets torch up for shapes with symbols.

    NNPACK is off, since a convolution would choose it from a batch size of 16 on, and so add a
    guard that changes nothing.
    """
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
    """Returns a fake CPU tensor for a static `meta`. All callers share it."""
    return new_fake(meta, symbolic=False)


def new_fake(meta: Meta, *, symbolic: bool, device: str = "cpu") -> torch.Tensor:
    """Returns a fake tensor of the caller's own.

    One with symbols remembers decisions, such as whether it is contiguous, so no two traces may
    share it.
    """
    with untraced():
        return fake_tensor.FakeTensor(
            _fake_mode(symbolic), meta.zeros("meta"), torch.device(device)
        )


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


def newest_autograd_node() -> int:
    """Returns the sequence number of the last node that autograd has made on this thread."""
    return _C._autograd._get_sequence_nr() - 1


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


def gradient_hooks(tensor: torch.Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()


def has_step_hooks(optimizer: Any) -> bool:
    """Returns whether code of the user's runs around `optimizer.step()`."""
    module: Any = sys.modules["torch.optim.optimizer"]
    shared = (
        *module._global_optimizer_pre_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    )
    packages = (getattr(hook, "__module__", "") for hook in shared)
    if any(not package.startswith(("shardir.", "torch.")) for package in packages):
        return True
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_accumulation_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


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


def mark_as_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for a tensor of a subclass."""
    tensor._is_param = True
