"""Rewrites ATen's views, copies and fills as core ops.

Values in the IR have no strides and never change. So a copy is its operand, and every kind of
reshape is one `view` to the result's shape.
"""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import MAX_ELEMENTS, Tensor
from shardir.dialects.rules.rule import wrap_dim
from shardir.dialects.sizes import Size, maximum, minimum
from shardir.frontend.importer.core import CoreBuilder, DimSlice, shape_of
from shardir.frontend.importer.rewrites import Args, first_argument, rewrite
from shardir.interop.assumptions import fixed, is_at_most, is_symbolic_trace


@rewrite(
    "clone alias alias_copy detach detach_copy lift_fresh lift_fresh_copy contiguous _lazy_clone"
)
@rewrite("_to_copy to type_as prims.convert_element_type")
def _cast(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.cast(first_argument(args), out.dtype)


@rewrite("view.default view_copy.default _unsafe_view reshape _reshape_alias _reshape_copy")
@rewrite("flatten unflatten squeeze squeeze_copy unsqueeze unsqueeze_copy")
@rewrite("prims.squeeze prims.collapse prims.split_dim prims.view_of")
def _view(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.view(first_argument(args), out.shape)


@rewrite("permute permute_copy t t_copy transpose.int transpose_copy")
def _permute(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    rank = len(out.shape)
    if "dims" in args:
        return b.permute(args["self"], [wrap_dim(dim, rank) for dim in args["dims"]])
    # `t` names no dims, and swaps the first with the last.
    one = wrap_dim(args.get("dim0", 0), rank)
    other = wrap_dim(args.get("dim1", -1), rank)
    swapped = {one: other, other: one}
    return b.permute(args["self"], [swapped.get(dim, dim) for dim in range(rank)])


@rewrite("expand expand_copy broadcast_to")
def _expand(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.expand(args["self"], out.shape)


@rewrite("copy fill")
def _overwrite(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """Nothing is left of the old contents, so the result is the source, broadcast and cast."""
    source = args["src"] if "src" in args else args["value"]
    if isinstance(source, SSAValue):
        return b.expand(b.cast(source, out.dtype), out.shape)
    return b.full(out, source)


@rewrite("full full_like new_full scalar_tensor")
def _full(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.full(out, args["fill_value"] if "fill_value" in args else args["s"])


@rewrite("ones ones_like new_ones")
def _ones(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    return b.full(out, 1)


@rewrite("eye")
def _eye(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """Torch's decomposition counts in 16 or 32 unsigned bits, for which `arange` has no kernel."""
    rows, columns = (b.aten("arange", shape=(n,), dtype="i64", start=0, end=n) for n in out.shape)
    is_diagonal = b.aten(
        "eq", b.view(rows, (out.shape[0], 1)), columns, shape=out.shape, dtype="i1"
    )
    return b.cast(is_diagonal, out.dtype)


@rewrite("zeros zeros_like new_zeros zero _efficientzerotensor")
@rewrite("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    zeros = b.full(out, 0)
    if "stride" in args:
        b.strides[zeros] = tuple(args["stride"])
    return zeros


@rewrite("arange")
def _arange(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    limits = {"start": args.get("start", 0), "end": args["end"], "step": args.get("step", 1)}
    return b.aten("arange", shape=out.shape, dtype=out.dtype, **limits)


@rewrite("slice.Tensor slice_copy select.int select_copy")
def _slice(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    dim, part = _selection(args, shape_of(args["self"]))
    sliced = b.slice(args["self"], dim, part)
    return b.view(sliced, out.shape)  # `select` drops the dim


@rewrite("slice_backward select_backward slice_scatter select_scatter")
def _scatter_slice(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """Writes a source into a slice: of `self` for a scatter, and of zeros for a backward."""
    dim, part = _selection(args, out.shape)
    is_scatter = "src" in args
    source = b.cast(args["src"] if is_scatter else args["grad_output"], out.dtype)
    source = b.view(source, (*out.shape[:dim], part.size, *out.shape[dim + 1 :]))
    if part.size == out.shape[dim]:
        return source
    if is_scatter:
        return b.aten(
            "slice_scatter", args["self"], source, shape=out.shape, dim=dim, **part.bounds
        )
    return b.aten("slice_backward", source, shape=out.shape, dim=dim, **part.bounds)


def _selection(args: Args, shape: Sequence[Size]) -> tuple[int, DimSlice]:
    """Returns the dim and the indices that the arguments of a slice or a select pick."""
    dim = wrap_dim(args["dim"], len(shape))
    size = shape[dim]
    if "index" in args:
        start = _from_start(args["index"], size)
        return dim, DimSlice(start, start + 1)
    start = _bound(args["start"], 0, size)
    stop = _bound(args["end"], size, size)
    if start != 0:
        stop = _clamped(stop, start, size)
    return dim, DimSlice(start, stop, fixed(args["step"]))


def _bound(index: Size | None, default: Size, size: Size) -> Size:
    """Returns one end of a slice as a position from 0 to `size`, by Python's rules."""
    if index is None:
        return default
    if isinstance(index, int) and abs(index) >= MAX_ELEMENTS:  # how torch writes an open end
        return size if index > 0 else 0
    return _clamped(_from_start(index, size), 0, size)


def _from_start(index: Size, size: Size) -> Size:
    return index if is_at_most(0, index) else index + size


def _clamped(index: Size, lowest: Size, highest: Size) -> Size:
    """Returns `index`, or the bound that it lies beyond.

    A trace decides the comparisons, as it did to find the result's shape. A file must hold for
    all sizes, so there they stay in the expression.
    """
    if not is_symbolic_trace():
        return maximum(minimum(index, highest), lowest)
    if not is_at_most(lowest, index):
        return lowest
    return index if is_at_most(index, highest) else highest


@rewrite(
    "split split_copy split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes"
)
@rewrite("unbind unbind_copy")
def _split(b: CoreBuilder, args: Args, *outs: Tensor) -> list[SSAValue]:
    rank = len(shape_of(args["self"]))
    dim = wrap_dim(args["dim"], rank)
    results = []
    start = 0
    for out in outs:
        length = out.shape[dim] if len(out.shape) == rank else 1  # `unbind` drops the dim
        sliced = b.slice(args["self"], dim, DimSlice(start, start + length))
        results.append(b.view(sliced, out.shape))
        start += length
    return results


@rewrite("cat.default")
def _cat(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    parts = [b.cast(part, out.dtype) for part in args["tensors"] if 0 not in shape_of(part)]
    if len(parts) < 2:
        return parts[0] if parts else b.full(out, 0)
    return b.aten("cat", *parts, shape=out.shape, dim=wrap_dim(args["dim"], len(out.shape)))
