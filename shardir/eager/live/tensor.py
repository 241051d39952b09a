"""The tensor that users hold in place of a parameter, a buffer or an optimizer's state."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.eager.live.assigned import storage_for
from shardir.eager.live.dispatch import execute, is_sharing_out, shards_of
from shardir.eager.live.loans import StorageHandle, lend
from shardir.eager.live.op_call import OpCall
from shardir.eager.live.origins import MemoryOrigin, note_origin
from shardir.eager.live.storage import Ref, Storage, View
from shardir.frontend.tracing.model_tensors import LIVE_REF, attributes_of
from shardir.frontend.tracing.mutation import functional_form
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.tape import aten, named, substitute
from shardir.interop.private import subclasses, swapping
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, is_composite, schema_of
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import ShardedTensor, Shards
from shardir.support.errors import ShardirError

_GRAD: Any = torch.Tensor.grad


class LiveTensor(ShardedTensor):
    """A tensor of the global shape that is backed by shards.

    Any op on it gives the one-device value, and a write reaches the shards. A result that is split
    is live too, and one that every rank holds is an ordinary tensor. An op that needs other ranks'
    shards is collective.
    """

    on_missing_gradient: ClassVar[Callable[[torch.Tensor], None] | None] = None
    """Called with the tensor when its `.grad` is read and there is none."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # pyright: ignore[reportAssignmentType]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        if any(map(internals.holds_tensors, types)):
            return NotImplemented  # the wrapper turns it into ops on the tensors within
        return _dispatch(func, args, kwargs or {})

    def full_tensor(self) -> torch.Tensor:
        """Returns a copy of the global value, as an ordinary tensor.

        Collective, unless the tensor is replicated.
        """
        ref = ref_of(self)
        with internals.untraced():
            shards = ref.storage.read()
            whole = shards.whole()
            is_own_shard = swapping.memory_id(whole) == swapping.memory_id(shards.first)
            if is_own_shard or ref.views:
                return ref.view_of(whole).clone(memory_format=torch.contiguous_format)
            return whole

    def _shards_in(self, layout: Layout, world: World) -> Shards:
        ref = ref_of(self)
        own = shards_of(ref) if ref.views else ref.storage.copy_for()
        if own.layout.mesh != layout.mesh or own.world.ranks != world.ranks:
            return Shards.cut_from(self.full_tensor(), world, layout)
        return own.resharded(layout)

    def to_local(self, rank: int | None = None) -> torch.Tensor:
        """Returns the shard of a rank of this process, by default the first.

        It is empty on a rank of another stage.
        """
        shards = shards_of(ref_of(self))
        if rank is not None and rank not in shards.tensors:
            raise ShardirError(
                f"this process has no shard of rank {rank!r}; it runs the ranks "
                f"{list(shards.tensors)}"
            )
        return shards.first if rank is None else shards.tensors[rank]

    @property
    def data(self) -> torch.Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Gives the tensor another value, which the step takes when it next runs.

        As on one device, old aliases keep the old value.
        """
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        _point_at(self, _ref_in_place_of(self, value))

    @property
    def grad(self) -> torch.Tensor | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        gradient = _GRAD.__get__(self)
        if gradient is None and LiveTensor.on_missing_gradient:
            LiveTensor.on_missing_gradient(self)
        return gradient

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        _GRAD.__set__(self, gradient)

    @grad.deleter
    def grad(self) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        _GRAD.__delete__(self)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns the global value, read-only, since a write to it could not reach the shards."""
        array = self.full_tensor().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def untyped_storage(self) -> Any:
        storage = ref_of(self).storage
        return storage.best.first.untyped_storage() if storage.home else StorageHandle(storage)

    def _typed_storage(self) -> Any:
        return _lent(self)._typed_storage()

    def data_ptr(self) -> int:
        """Returns the address of the whole value on this tensor's device.

        It can be read and written until the next step.
        """
        return _lent(self).data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _lent(self).detach().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        """Returns a copy that is sharded as this tensor is, and belongs to no step."""
        ref = ref_of(self)
        key = ("shardir", id(ref.storage))  # so that views of one storage stay tied
        if key not in memo:
            memo[key] = Storage([ref.storage.read().clone()])
        copied = ref._replace(storage=memo[key])
        shards = copied.storage.best
        result = _like(self, copied.view_of(shards.first) if shards.is_replicated else copied)
        vars(result).update(copy.deepcopy(attributes_of(self), memo))
        if not isinstance(self, torch.nn.Parameter) and self.is_leaf:
            result.grad = copy.deepcopy(self.grad, memo)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Pickles the value as an ordinary tensor, so that the file loads without shardir."""
        ordinary = _like(self, self.full_tensor().cpu())
        vars(ordinary).update(attributes_of(self))
        return ordinary.__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        """Shows no values that would need the other ranks, so that one rank can print it."""
        storage = ref_of(self).storage
        shards = storage.best if storage.world.runs_all_ranks else storage.unsettled_copy
        if shards.is_replicated or shards.world.runs_all_ranks:
            return f"LiveTensor({self.full_tensor()}, layout={shards.layout!r})"
        return f"LiveTensor(size={tuple(self.shape)}, dtype={self.dtype}, layout={shards.layout!r})"


def ref_of(tensor: torch.Tensor) -> Ref:
    """Returns the storage and the views that a live tensor stands for."""
    return vars(tensor)[LIVE_REF]


def live(ref: Ref, cls: type[LiveTensor] = LiveTensor) -> LiveTensor:
    """Returns a new live tensor that stands for `ref`."""
    tensor = subclasses.wrapper(cls, ref.meta, ref.storage.world.device)
    vars(tensor)[LIVE_REF] = ref
    return tensor


def make_live(tensor: torch.Tensor, ref: Ref) -> None:
    """Makes a tensor stand for `ref`, which has the same value.

    It stays the same object, with all that is attached to it. Its own memory is freed, unless other
    tensors use it. Those are left to `follow_aliases`.
    """
    if isinstance(tensor, LiveTensor) and tensor.is_leaf and not tensor.is_inference():
        _point_at(tensor, ref)
        if tensor.grad is not None and tensor.grad.device != tensor.device:
            tensor.grad = tensor.grad.to(tensor.device)
        return
    with torch.inference_mode(False):
        old = turn_into(tensor, live(ref))
    note_origin(ref.storage, MemoryOrigin(old, weakref.ref(tensor)))


def turn_into(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Makes `tensor` the live tensor `source`, and returns a tensor with its old contents.

    `source` is used up.
    """
    source.__class__ = subclasses.deriving_from(LiveTensor, type(tensor))
    ref = vars(source).pop(LIVE_REF)
    if isinstance(tensor, LiveTensor):
        vars(source)[LIVE_REF] = ref_of(tensor)
    vars(tensor)[LIVE_REF] = ref
    return swapping.become(tensor, source)


gradient_of: Callable[[torch.Tensor], torch.Tensor | None] = _GRAD.__get__
"""Returns a tensor's `.grad`, without counting as a read of the loop's."""


def version_of(tensor: torch.Tensor) -> Callable[[], int]:
    """Returns a function that counts the writes to a tensor's memory.

    It does not keep the tensor's autograd graph alive.
    """
    if isinstance(tensor, LiveTensor):
        storage = ref_of(tensor).storage
        return lambda: storage.version
    return partial(subclasses.version, tensor.detach())


def _point_at(tensor: torch.Tensor, ref: Ref) -> None:
    """Makes a live tensor stand for another ref, as an assignment to `.data` does."""
    if ref is ref_of(tensor):  # as after `p.data *= 0.99`
        return
    with torch.inference_mode(tensor.is_inference()), internals.untraced():
        swapping.assign_data(tensor, live(ref))
    vars(tensor)[LIVE_REF] = ref


def _ref_in_place_of(tensor: torch.Tensor, value: torch.Tensor) -> Ref:
    """Returns the ref that `tensor` gets when `value` is assigned to it.

    An ordinary value is split as `tensor` is, and the two go on sharing their memory.
    """
    if isinstance(value, LiveTensor):
        return ref_of(value)
    ref = Ref.to_all_of(storage_for(value, ref_of(tensor).storage))
    if ref.storage.home or not subclasses.has_memory(value):
        return ref
    if value.is_leaf and not swapping.has_aliases(value) and not swapping.is_held_by_torch(value):
        make_live(value, ref)  # which saves the search for aliases
    else:
        note_origin(ref.storage, MemoryOrigin(value.data, version=ref.storage.version))
    return ref


def _lent(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the whole value as an ordinary tensor, whose writes reach the shards."""
    ref = ref_of(tensor)
    with internals.untraced():
        return ref.view_of(ref.storage.best.first if ref.storage.home else lend(ref.storage))


def _like(original: LiveTensor, value: torch.Tensor | Ref) -> torch.Tensor:
    """Returns a new leaf of the original's class: ordinary from a tensor, and live from a ref."""
    is_parameter = isinstance(original, torch.nn.Parameter)
    if isinstance(value, Ref):
        result = live(value, type(original)).requires_grad_(original.requires_grad)
        if is_parameter:
            internals.mark_as_parameter(result)
        return result
    torchs_class = torch.nn.Parameter if is_parameter else torch.Tensor
    cls = subclasses.users_class(type(original)) or torchs_class
    return subclasses.as_instance_of(cls, value, original.requires_grad)


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op on live tensors. Views and comparisons end here; the rest go to `execute`."""
    if (
        op is aten.detach.default
        and not args[0].is_inference()
        and not torch.is_inference_mode_enabled()
    ):
        return _detached(args[0])
    schema = schema_of(op)
    if is_composite(op):  # autograd splits these up, but not in inference mode
        return op.decompose(*args, **kwargs)
    if op in _COMPARISONS:
        return _COMPARISONS[op](*args, **kwargs)
    if torch.Tag.inplace_view in op.tags or schema.name == "set_":
        return _change_geometry(op, args, kwargs)
    if (schema.is_view or op is aten._unsafe_view.default) and isinstance(args[0], LiveTensor):
        return _view(op, args, kwargs)
    call = OpCall(op, *substitute([args, kwargs], LiveTensor, ref_of))
    results = substitute(execute(call), Shards | Ref, as_tensor)
    if schema.mutates and len(schema.returns) <= len(call.written):
        # An in-place or `out=` op returns the very tensors that it has written.
        values = named(op, args, kwargs)
        written = [values[argument.name] for argument in schema.arguments if argument.written]
        results = written[: len(schema.returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)
    return tuple(results) if len(schema.returns) > 1 else results


def _detached(tensor: torch.Tensor) -> LiveTensor:
    """Returns `tensor.detach()`, which is refused for a parameter whose shards are gone.

    So `torch.save(model.state_dict(), path)` fails before it has emptied the last good file.
    """
    ref = ref_of(tensor)
    if isinstance(tensor, torch.nn.Parameter):
        ref.storage.world.require_readable(ref.storage.unsettled_copy.layout)
    return live(ref)


def as_tensor(result: Shards | Ref) -> torch.Tensor:
    """Returns an op's result as a live tensor, or as an ordinary one if every rank holds it whole.

    While products are being shared out, only a scalar becomes ordinary.
    """
    if isinstance(result, Ref):
        return live(result)
    if result.is_replicated and not (is_sharing_out() and result.layout.shape):
        return result.first
    return live(Ref.to_all_of(Storage([result])))


def _view(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns the result of a view op.

    Nothing runs: the view is recorded, and joins the program of each op that uses it.
    """
    ref = ref_of(args[0])

    def viewed(meta: Meta, which: int | None = None) -> LiveTensor:
        is_same = meta == ref.meta and op not in (aten._conj.default, aten._neg_view.default)
        views = ref.views if is_same else (*ref.views, View(op, tuple(args[1:]), kwargs, which))
        result = Ref(ref.storage, views, meta)
        return live(Ref.reshaping(ref.storage, meta.shape) if views and result.is_all else result)

    metas = ref.meta if op is aten.detach.default else infer(op, args, kwargs)
    with torch.inference_mode(args[0].is_inference()):
        if isinstance(metas, Meta):
            return viewed(metas)
        return [viewed(meta, which) for which, meta in enumerate(metas)]


def _change_geometry(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Runs an op that changes a tensor's shape, strides or storage in place, such as `t_`."""
    tensor = args[0]
    functional = functional_form(op)
    if schema_of(op).name == "resize_" and tuple(args[1]) == tensor.shape:
        return tensor
    if isinstance(tensor, LiveTensor) and op is aten.set_.source_Tensor:
        view = live(_ref_in_place_of(tensor, args[1]))
    elif isinstance(tensor, LiveTensor) and functional and schema_of(functional).is_view:
        view = _view(functional, args, kwargs)
    else:
        raise ShardirError(
            f"{op} changes a tensor's storage, but a sharded one has none; assign to .data, or "
            "copy_"
        )
    internals.repoint(tensor, view)
    vars(tensor)[LIVE_REF] = ref_of(view)
    return tensor


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


_COMPARISONS = {
    aten.equal.default: _equal,
    aten.allclose.default: lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
    aten.is_same_size.default: lambda first, second: first.shape == second.shape,
}
"""These return Python values, so they have no rules, and would gather both operands."""


def _with_data(tensor: LiveTensor) -> torch.Tensor:
    """Returns the data that an ordinary tensor gets when `tensor` is assigned to its `.data`.

    That tensor becomes live at the next `follow_aliases`.
    """
    ref = ref_of(tensor)
    whole = ref.storage.read().whole().clone()
    data = ref.view_of(whole).data
    note_origin(ref.storage, MemoryOrigin(whole, version=ref.storage.version))
    return data


subclasses.supply_assigned_data(LiveTensor, _with_data)
subclasses.allow_foreach(LiveTensor)
