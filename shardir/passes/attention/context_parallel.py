"""The `context-parallel` pass, which chooses how each attention op runs over a split sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from shardir.dialects.aten.attention_masks import Band, Masks, attentions_in, query_and_key
from shardir.dialects.aten.attention_shards import striped
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.dist.axes import Axis, AxisRole
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.types import is_float, is_tensor, set_type, tensor_of, with_layout
from shardir.dialects.module import mesh_of, refresh_signature, steps_of
from shardir.dialects.settings import update_options
from shardir.dialects.sizes import Size, divides, estimate
from shardir.passes.attention.mask_inputs import keep_mask_inputs_whole
from shardir.passes.attention.methods import METHODS, AttentionShape, fastest_method, wants_stripes
from shardir.passes.cost import cluster_of
from shardir.passes.remarks import remark
from shardir.passes.sharding.inference import is_open
from shardir.passes.tiling.trimming import trim_before_propagation
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class ContextParallel(ModulePass):
    """Chooses how each attention op gets the keys of other ranks along `cp`, and marks it for
    `expand-attention`.

    Runs before `propagate`, which then keeps a marked op's keys split as its queries are. `method`
    is "ring", "ulysses" or "gather", and by default the one that the cost model predicts to be
    fastest. An op that gathers needs no mark, and one with other keys than queries always gathers.
    If a ring is causal and `cp` divides its length, the inputs are striped, so that every rank has
    early and late positions. Integer inputs that masks are made from, such as `attention_mask`,
    stay whole. A slice of wide rows, as in `logits[:, :-1]`, moves to before their product, so that
    only the narrow side is gathered for it.
    """

    name = "context-parallel"

    method: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        wanted = update_options(op, context_parallel=self.method).context_parallel
        mesh = mesh_of(op)
        axes = mesh.axes_for(AxisRole.CONTEXT)
        if wanted and not axes:
            raise ShardirError(f"context_parallel needs a 'cp' axis, but the mesh is {mesh}")
        axis = next((axis for axis in axes if axis.size > 1), None)
        if axis is None:
            return
        for function in steps_of(op):
            attentions = list(filter(_has_no_layout, attentions_in(function)))
            _remark_on_obstacles(function, attentions, wanted)
            for attention in attentions:
                _mark(op, function, attention, axis, wanted)
            keep_mask_inputs_whole(function)
            trim_before_propagation(function, mesh)


def _has_no_layout(op: AtenOp) -> bool:
    return not any(tensor_of(result).layout for result in op.results)


def _remark_on_obstacles(
    function: FuncOp, attentions: Sequence[AtenOp], wanted: str | None
) -> None:
    """Tells the user where the `wanted` method cannot be used: once for each reason."""
    if wanted in ("ring", "ulysses") and is_open(function) and not attentions_in(function):
        reason = "nothing calls scaled_dot_product_attention"
        remark(function, f"context_parallel={wanted!r} has no effect: {reason}")
    first_with_reason = {_obstacle(op, wanted): op for op in reversed(attentions)}
    for reason, op in first_with_reason.items():
        if reason:
            remark(op, f"this attention cannot use context_parallel={wanted!r}, since {reason}")


def _mark(module: ModuleOp, function: FuncOp, op: AtenOp, axis: Axis, wanted: str | None) -> None:
    """Gives an op its method: the one that it has already, the wanted one, or the fastest."""
    possible = tuple(method for method in METHODS if not _obstacle(op, method))
    method = op.arg("context_parallel") or (wanted if wanted in possible else None)
    if method is None:
        shape = _shape_of(op, axis)
        method = fastest_method(shape, possible, mesh_of(module), axis, cluster_of(module))
    if method != "gather":
        op.attributes["context_parallel"] = to_attr(method)
    query, _ = query_and_key(op)
    length = query.shape[2]
    if method == "ring" and wants_stripes(Masks.of(op), length) and divides(axis.size, length):
        _stripe_inputs(function, length, axis)


def _obstacle(op: AtenOp, method: str | None) -> str | None:
    """Returns why an op cannot use a method, in words for the user, or None if it can."""
    query, key = query_and_key(op)
    masks = Masks.of(op)
    if method in (None, "gather"):
        return None
    if query.shape[2] != key.shape[2] or query.shape[2] in (0, 1):
        return "its keys are another sequence than its queries"
    has_bias = masks.attn_mask is not None and is_float(tensor_of(masks.attn_mask).dtype)
    if method == "ring" and has_bias and (masks.band.is_bounded or masks.comparisons):
        return "it has both a bias and is_causal; put the causal mask into the bias"
    return None


def _shape_of(op: AtenOp, axis: Axis) -> AttentionShape:
    query, key = query_and_key(op)
    masks = Masks.of(op)
    rows, heads, length, features = estimate(query.shape)
    return AttentionShape(
        rows=rows or 1,
        heads=heads or 1,
        groups=estimate(key.shape[1]) or 1,
        length=length,
        features=features,
        dtype=query.dtype,
        band=Band(*estimate(tuple(masks.band))),
        wants_stripes=wants_stripes(masks, length),
        has_stripes=divides(axis.size, query.shape[2]),
    )


def _stripe_inputs(function: FuncOp, length: Size, axis: Axis) -> None:
    """Deals the positions of the step's inputs to the ranks in turn, in place of in blocks.

    Every rank is given whole sequences, so it can take any positions at no cost.
    """
    in_blocks = (Factor(length, (axis,)),)
    for argument in filter(is_tensor, function.args):
        layout = tensor_of(argument).layout
        if layout and in_blocks in layout.dims:
            dims = (striped(length, axis) if dim == in_blocks else dim for dim in layout.dims)
            set_type(argument, with_layout(argument, layout.with_dims(dims)))
    refresh_signature(function)
