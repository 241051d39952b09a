"""The tensor that users hold in place of a parameter, a buffer or an optimizer's state."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shardir.dialects.dist.layout import Layout
from shardir.errors import ShardirError
from shardir.frontend.tracing.model_tensors import LIVE_REF
from shardir.frontend.tracing.mutation import functional_form
from shardir.frontend.tracing.shapes import infer
from shardir.frontend.tracing.tape import aten, named, substitute
from shardir.interop.private import subclasses
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import Meta, OpOverload, schema_of
from shardir.runtime.distributed.world import World
from shardir.runtime.live.call import LiveCall
from shardir.runtime.live.dispatch import execute, is_sharing_out, shards_of
from shardir.runtime.live.shards import Shards
from shardir.runtime.live.storage import Ref, Storage, View


class LiveTensor(torch.Tensor):
    """A tensor of the global shape that is backed by shards.

    Any op on it gives the one-device value, and a write reaches the shards. A result that is split is live too, and
    one that every rank holds is an ordinary tensor. An op that needs other ranks' shards is collective.
    """

    __torch_function__ = internals.NO_TORCH_FUNCTION  # pyright: ignore[reportAssignmentType]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        return _dispatch(func, args, kwargs or {})

    def full_tensor(self) -> torch.Tensor:
        """A copy of the global value, as an ordinary tensor. Collective, unless the tensor is replicated."""
        ref = ref_of(self)
        with internals.untraced():
            shards = ref.storage.read()
            value = ref.view_of(shards.whole())
            return value.clone(memory_format=torch.contiguous_format) if shards.is_replicated or ref.views else value

    def to_local(self, rank: int | None = None) -> torch.Tensor:
        """The shard of a rank of this process, by default the first. It is empty on a rank of another stage."""
        shards = shards_of(ref_of(self))
        if rank is not None and rank not in shards.tensors:
            raise ShardirError(f"this process has no shard of rank {rank!r}; it runs the ranks {list(shards.tensors)}")
        return shards.first if rank is None else shards.tensors[rank]

    @property
    def data(self) -> torch.Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        """As on one device, this tensor's old aliases keep the old value. The step takes the new one when it runs."""
        make_live(self, ref_of(_live_beside(self, value)))

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it could not reach the shards."""
        array = self.full_tensor().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def untyped_storage(self) -> torch.UntypedStorage:
        """Libraries compare storages to find tied weights. It holds the values only after `data_ptr`."""
        with internals.untraced():
            return ref_of(self).storage.host_copy.untyped_storage()

    def data_ptr(self) -> int:
        """The address of a copy on the host, as safetensors needs it. The next step frees the copy."""
        ref = ref_of(self)
        with internals.untraced():
            return ref.view_of(ref.storage.host_copy.copy_(ref.storage.read().whole())).data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.full_tensor().__dlpack__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        """The copy is as sharded as this tensor, and belongs to no step."""
        ref = ref_of(self)
        if (key := ("shardir", id(ref.storage))) not in memo:
            memo[key] = Storage([ref.storage.read().clone()])
        if ref.storage.copy_for().is_replicated:
            result = _like(self, ref.view_of(memo[key].best.first))
        else:
            result = _like(self, live(ref._replace(storage=memo[key])))
        vars(result).update(copy.deepcopy(_attributes(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """It is saved as an ordinary tensor, so that the file loads without shardir."""
        return _like(self, self.full_tensor().cpu()).__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else format(repr(self), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        """Shows no values that would need the other ranks, so that one rank can print it."""
        ref = ref_of(self)
        if (shards := ref.storage.best).is_replicated or shards.world.simulated:
            return f"LiveTensor({self.full_tensor()}, layout={shards.layout!r})"
        return f"LiveTensor(size={tuple(self.shape)}, dtype={self.dtype}, layout={shards.layout!r})"


def ref_of(tensor: torch.Tensor) -> Ref:
    return vars(tensor)[LIVE_REF]


def live(ref: Ref) -> LiveTensor:
    tensor = subclasses.wrapper(LiveTensor, ref.meta, ref.storage.world.device)
    vars(tensor)[LIVE_REF] = ref
    return tensor


def make_live(tensor: torch.Tensor, ref: Ref) -> None:
    """Frees a tensor's data and makes it live. It stays the same object, for whoever else refers to it."""
    with torch.inference_mode(False):
        subclasses.become(tensor, live(ref))
    vars(tensor)[LIVE_REF] = ref


def version_of(tensor: torch.Tensor) -> Callable[[], int]:
    """A count of the writes to a tensor's memory. It does not keep the tensor's autograd graph alive."""
    if isinstance(tensor, LiveTensor):
        storage = ref_of(tensor).storage
        return lambda: storage.version
    return partial(subclasses.version, tensor.detach())


def _live_beside(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value` as a live tensor that can take the place of `tensor`."""
    if isinstance(value, LiveTensor):
        return value
    like = ref_of(tensor).storage.best
    layout = like.layout if value.shape == like.layout.shape else Layout.replicated(like.layout.mesh, value.shape)
    return live(Ref.to_all_of(Storage([Shards.cut_from(value.detach(), like.world, layout).clone()])))


def _like(original: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(value, original.requires_grad)
    return value.detach().requires_grad_(original.requires_grad)


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != LIVE_REF}


def _dispatch(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is aten.detach.default and not args[0].is_inference() and not torch.is_inference_mode_enabled():
        return live(ref_of(args[0]))
    schema = schema_of(op)
    if internals.is_composite(op):  # autograd splits these up, but not in inference mode
        return op.decompose(*args, **kwargs)
    if op in _COMPARISONS:
        return _COMPARISONS[op](*args, **kwargs)
    if torch.Tag.inplace_view in op.tags or schema.name == "set_":
        return _change_geometry(op, args, kwargs)
    if (schema.is_view or op is aten._unsafe_view.default) and isinstance(args[0], LiveTensor):
        return _view(op, args, kwargs)
    call = LiveCall(op, *substitute([args, kwargs], LiveTensor, ref_of))
    results = substitute(execute(call), Shards | Ref, as_tensor)
    if schema.mutates and len(schema.returns) <= len(call.written):
        values = named(op, args, kwargs)
        results = [values[argument.name] for argument in schema.arguments if argument.written][: len(schema.returns)]
        return tuple(results) if len(results) > 1 else next(iter(results), None)
    return tuple(results) if len(schema.returns) > 1 else results


def as_tensor(result: Shards | Ref) -> torch.Tensor:
    """Live, unless every rank holds all of it. A matrix stays live while its products are to be shared out."""
    if isinstance(result, Ref):
        return live(result)
    if result.is_replicated and not (is_sharing_out() and result.layout.shape):
        return result.first
    return live(Ref.to_all_of(Storage([result])))


def shards_in(tensor: Any, layout: Layout, world: World) -> Shards:
    """Any tensor in a layout. The shards may be the tensor's own. Collective if it is live."""
    if not isinstance(tensor, LiveTensor):
        return Shards.cut_from(tensor.detach().resolve_conj(), world, layout)
    ref = ref_of(tensor)
    own = shards_of(ref) if ref.views else ref.storage.copy_for()
    if own.layout.mesh != layout.mesh or own.world.ranks != world.ranks:
        return Shards.cut_from(tensor.full_tensor(), world, layout)
    return own.resharded(layout)


def _view(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Nothing runs: the view is kept, and joins the program of each op that uses it."""
    ref = ref_of(args[0])

    def viewed(meta: Meta, which: int | None = None) -> LiveTensor:
        is_same = meta == ref.meta and op not in (aten._conj.default, aten._neg_view.default)
        views = ref.views if is_same else (*ref.views, View(op, tuple(args[1:]), kwargs, which))
        return live(Ref(ref.storage, views, meta))

    metas = ref.meta if op is aten.detach.default else infer(op, args, kwargs)
    with torch.inference_mode(args[0].is_inference()):
        return viewed(metas) if isinstance(metas, Meta) else list(map(viewed, metas, range(len(metas))))


def _change_geometry(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    tensor, functional = args[0], functional_form(op)
    if schema_of(op).name == "resize_" and tuple(args[1]) == tensor.shape:
        return tensor
    if isinstance(tensor, LiveTensor) and op is aten.set_.source_Tensor:
        view = _live_beside(tensor, args[1])
    elif isinstance(tensor, LiveTensor) and functional and schema_of(functional).is_view:
        view = _view(functional, args, kwargs)
    else:
        raise ShardirError(f"{op} changes a tensor's storage, but a sharded one has none; assign to .data, or copy_")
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
    ref = ref_of(tensor)
    return ref.view_of(ref.storage.read().whole().clone())


subclasses.supply_assigned_data(LiveTensor, _with_data)
subclasses.allow_foreach(LiveTensor)
