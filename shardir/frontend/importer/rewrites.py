"""ATen's views, copies and fills as core ops."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import MAX_ELEMENTS, Tensor
from shardir.dialects.rules.rule import wrap_dim
from shardir.dialects.sizes import Size, maximum, minimum
from shardir.frontend.importer.core import Core, Part, shape_of
from shardir.interop.assumptions import fixed, is_at_most, is_symbolic_trace

Args = dict[str, Any]
Rewrite = Callable[..., SSAValue | Sequence[SSAValue] | None]
"""`(builder, arguments by name, *result types)`, to the results, or to None if the op is to stay as it is."""

RewriteT = TypeVar("RewriteT", bound=Rewrite)
REWRITES: dict[str, Rewrite] = {}


def rewrite(names: str) -> Callable[[RewriteT], RewriteT]:
    """A name is an ATen packet, for all of its overloads, or `packet.overload`."""

    def register(function: RewriteT) -> RewriteT:
        REWRITES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def first(args: Args) -> Any:
    return next(iter(args.values()))


@rewrite("clone alias alias_copy detach detach_copy lift_fresh lift_fresh_copy contiguous _lazy_clone")
@rewrite("_to_copy to type_as prims.convert_element_type")
def _cast(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.cast(first(args), out.dtype)


@rewrite("view.default view_copy.default _unsafe_view reshape _reshape_alias _reshape_copy flatten unflatten")
@rewrite("squeeze squeeze_copy unsqueeze unsqueeze_copy prims.squeeze prims.collapse prims.split_dim prims.view_of")
def _view(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.view(first(args), out.shape)


@rewrite("permute permute_copy t t_copy transpose.int transpose_copy")
def _permute(b: Core, args: Args, out: Tensor) -> SSAValue:
    rank = len(out.shape)
    if "dims" in args:
        return b.permute(args["self"], [wrap_dim(dim, rank) for dim in args["dims"]])
    one, other = wrap_dim(args.get("dim0", 0), rank), wrap_dim(args.get("dim1", -1), rank)
    return b.permute(args["self"], [{one: other, other: one}.get(dim, dim) for dim in range(rank)])


@rewrite("expand expand_copy broadcast_to")
def _expand(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.expand(args["self"], out.shape)


@rewrite("copy fill")
def _overwrite(b: Core, args: Args, out: Tensor) -> SSAValue:
    source = args["src"] if "src" in args else args["value"]
    return b.expand(b.cast(source, out.dtype), out.shape) if isinstance(source, SSAValue) else b.full(out, source)


@rewrite("full full_like new_full scalar_tensor")
def _full(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.full(out, args["fill_value"] if "fill_value" in args else args["s"])


@rewrite("ones ones_like new_ones")
def _ones(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.full(out, 1)


@rewrite("zeros zeros_like new_zeros zero _efficientzerotensor")
@rewrite("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(b: Core, args: Args, out: Tensor) -> SSAValue:
    zeros = b.full(out, 0)
    if "stride" in args:
        b.strides[zeros] = tuple(args["stride"])
    return zeros


@rewrite("arange")
def _arange(b: Core, args: Args, out: Tensor) -> SSAValue:
    limits = {"start": args.get("start", 0), "end": args["end"], "step": args.get("step", 1)}
    return b.aten("arange", shape=out.shape, dtype=out.dtype, **limits)


@rewrite("slice.Tensor slice_copy select.int select_copy")
def _slice(b: Core, args: Args, out: Tensor) -> SSAValue:
    return b.view(b.slice(args["self"], *_part(args, shape_of(args["self"]))), out.shape)


@rewrite("slice_backward select_backward slice_scatter select_scatter")
def _place(b: Core, args: Args, out: Tensor) -> SSAValue:
    dim, part = _part(args, out.shape)
    source = b.cast(args["src"] if "src" in args else args["grad_output"], out.dtype)
    source = b.view(source, (*out.shape[:dim], part.size, *out.shape[dim + 1 :]))
    if part.size == out.shape[dim]:
        return source
    name, operands = ("slice_scatter", (args["self"], source)) if "src" in args else ("slice_backward", (source,))
    return b.aten(name, *operands, shape=out.shape, dim=dim, **part.bounds)


def _part(args: Args, shape: Sequence[Size]) -> tuple[int, Part]:
    dim = wrap_dim(args["dim"], len(shape))
    if "index" in args:
        start = args["index"] if is_at_most(0, args["index"]) else args["index"] + shape[dim]
        return dim, Part(start, start + 1)
    start, stop = _bound(args["start"], 0, shape[dim]), _bound(args["end"], shape[dim], shape[dim])
    return dim, Part(start, _clamped(stop, start, shape[dim]) if start != 0 else stop, fixed(args["step"]))


def _bound(index: Size | None, default: Size, size: Size) -> Size:
    """One end of a slice, as Python takes it."""
    if index is None:
        return default
    if isinstance(index, int) and abs(index) >= MAX_ELEMENTS:
        return size if index > 0 else 0
    return _clamped(index if is_at_most(0, index) else index + size, 0, size)


def _clamped(index: Size, lowest: Size, highest: Size) -> Size:
    """A trace decides the comparisons, as it did to find the result's shape. For a file they stay open."""
    if not is_symbolic_trace():
        return maximum(minimum(index, highest), lowest)
    return lowest if not is_at_most(lowest, index) else index if is_at_most(index, highest) else highest


@rewrite("split split_copy split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes")
@rewrite("unbind unbind_copy")
def _split(b: Core, args: Args, *outs: Tensor) -> list[SSAValue]:
    rank = len(shape_of(args["self"]))
    dim = wrap_dim(args["dim"], rank)
    ends = list(accumulate(out.shape[dim] if len(out.shape) == rank else 1 for out in outs))
    parts = zip([0, *ends], ends, outs, strict=False)
    return [b.view(b.slice(args["self"], dim, Part(start, end)), out.shape) for start, end, out in parts]


@rewrite("cat.default")
def _cat(b: Core, args: Args, out: Tensor) -> SSAValue:
    parts = [b.cast(part, out.dtype) for part in args["tensors"] if 0 not in shape_of(part)]
    if len(parts) < 2:
        return parts[0] if parts else b.full(out, 0)
    return b.aten("cat", *parts, shape=out.shape, dim=wrap_dim(args["dim"], len(out.shape)))
