"""Predicts an op's time by the roofline: the longer of its arithmetic and its memory traffic."""

import math
import re
from collections.abc import Callable, Sequence

from xdsl.ir import Operation

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.maps import MAPPED_DIMS, MapOp
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.dialects.optim import FusedUpdateOp
from shardir.dialects.sizes import estimate
from shardir.options.cluster import Cluster
from shardir.passes.cost.attention import computed_share
from shardir.support.caches import shape_cache

Shapes = Sequence[Shape]


def op_seconds(op: RuledOp, cluster: Cluster, layouts: Sequence[Layout] | None = None) -> float:
    """Returns the time of one run of an op, on one microbatch and on the busiest rank.

    `layouts`, for the operands and then the results, replace the op's own.
    """
    tensors = [tensor_of(value) for value in (*op.tensors, *op.results)]
    if layouts is not None:
        pairs = zip(tensors, layouts, strict=True)
        tensors = [Tensor(tensor.shape, tensor.dtype, layout) for tensor, layout in pairs]
    if isinstance(op, MapOp):
        return _mapped_seconds(op, cluster, tensors)
    is_attention = op.name in REQUIRED_OPERANDS
    share = computed_share(op, tensors) if is_attention else 1
    return _seconds(type(op), tuple(tensors), len(op.results), share, cluster)


def unsplit_seconds(op: RuledOp, cluster: Cluster) -> float:
    """Returns the time of an op on the whole of its tensors, without its launch."""
    values = (*op.tensors, *op.results)
    tensors = tuple(tensor_of(value)._replace(layout=None) for value in values)
    if isinstance(op, MapOp):
        return 0.0
    share = computed_share(op, tensors) if op.name in REQUIRED_OPERANDS else 1
    return max(_seconds(type(op), tensors, len(op.results), share, cluster) - cluster.launch, 0.0)


def _mapped_seconds(op: MapOp, cluster: Cluster, tensors: Sequence[Tensor]) -> float:
    """Returns the time of the inner op, once for each index that the busiest rank holds."""
    count = op.arg(MAPPED_DIMS)
    layouts = [layout.with_dims(layout.dims[count:]) for _, _, layout in tensors if layout]
    indices = math.prod(_first_shard(tensors[-1])[:count])
    return indices * op_seconds(op.inner(), cluster, layouts or None)


def update_seconds(op: FusedUpdateOp, cluster: Cluster) -> float:
    """Returns the time of a fused update, which reads gradients, and reads and writes the rest."""
    traffic = sum(
        tensor_of(value).bytes for value in (*op.operands[: op.first_shared], *op.results)
    )
    return cluster.launch + traffic / (cluster.memory_bandwidth * cluster.update_share)


def is_product(op: Operation) -> bool:
    """Returns whether an op contracts two operands, so that arithmetic can bound its time."""
    return isinstance(op, AtenOp) and op.name.removeprefix("aten.") in _PRODUCTS


def flops_of(op: Operation) -> float:
    """Returns a product's flops over all ranks, whatever its masks hide, and 0 for another op."""
    if not is_product(op):
        return 0
    inputs = [estimate(tensor_of(value).shape) for value in op.operands]
    outputs = [estimate(tensor_of(value).shape) for value in op.results]
    return _FLOPS[op.name.removeprefix("aten.")](inputs, outputs)


@shape_cache
def _seconds(
    kind: type[RuledOp], tensors: tuple[Tensor, ...], results: int, share: float, cluster: Cluster
) -> float:
    """Applies the roofline. The last `results` of `tensors` are results."""
    traffic = sum(tensor.bytes for tensor in tensors)
    if not issubclass(kind, AtenOp):  # an optimizer's update, which shares its launch with others
        return traffic / cluster.memory_bandwidth
    if kind.definition.view:
        return cluster.launch / 2
    name = kind.name.removeprefix("aten.")
    shapes = [_first_shard(tensor) for tensor in tensors]
    flops = _FLOPS[name](shapes[:-results], shapes[-results:]) * share if name in _FLOPS else 0
    if name in _LOOKUPS:
        traffic -= max(tensors[0].bytes - tensors[-results].bytes, 0)
    flops_share = cluster.attention_share if name.startswith("attention") else 1
    bandwidth_share = cluster.nonlinear_share if _NONLINEAR.search(name) else 1
    arithmetic = flops / (cluster.flops(tensors[0].dtype) * flops_share)
    streaming = traffic / (cluster.memory_bandwidth * bandwidth_share)
    repacking = cluster.repacking * streaming if flops else 0
    return cluster.launch + max(arithmetic, streaming) + repacking


def _first_shard(tensor: Tensor) -> Shape:
    """Returns the first rank's shape, which is the largest, with a number for each symbol."""
    layout = tensor.layout
    if layout is None:
        return estimate(tensor.shape)
    return estimate(layout.local_shape({axis.name: 0 for axis in layout.split_axes}))


def _product(inputs: Shapes, outputs: Shapes) -> float:
    return 2 * math.prod(outputs[0]) * inputs[0][-1]


def _attention(query: Shape, key: Shape) -> float:
    return 4 * math.prod(query) * key[-2]


def _convolution(output: Shape, weight: Shape) -> float:
    return 2 * math.prod(output) * math.prod(weight[1:])


def _recurrence(inputs: Shapes, _: Shapes) -> float:
    """Every matrix among the operands is applied to each position of each row."""
    weights = sum(math.prod(shape) for shape in inputs if len(shape) == 2)
    return 2 * math.prod(inputs[0][:2]) * weights


_PRODUCTS: dict[str, Callable[[Shapes, Shapes], float]] = {
    "mm": _product,
    "bmm": _product,
    "expert_mm": _product,
    "_scaled_mm": _product,
    "int8_linear_matmul": _product,
    "expert_outer": lambda inputs, _: 2 * math.prod(inputs[0]) * inputs[1][-1],
    "addmm": lambda inputs, outputs: _product(inputs[1:], outputs),
    "attention": lambda inputs, _: _attention(inputs[0], inputs[1]),
    "attention_backward": lambda inputs, _: 2.5 * _attention(inputs[1], inputs[2]),
    "convolution": lambda inputs, outputs: _convolution(outputs[0], inputs[1]),
    "convolution_backward": lambda inputs, outputs: (
        _convolution(inputs[0], inputs[2]) * sum(len(shape) > 1 for shape in outputs)
    ),
}
_FLOPS = _PRODUCTS | {
    "recurrence": _recurrence,
    "recurrence_backward": lambda inputs, outputs: 3 * _recurrence(inputs, outputs),
}
"""The flops of the ops that arithmetic can bound, from their operands' and results' shapes."""

_NONLINEAR = re.compile("softmax|norm|silu|gelu|sigmoid|tanh|^(exp|log|sin|cos|erf)$")
"""Ops that evaluate a transcendental function, or go over each row more than once."""

_LOOKUPS = frozenset({"embedding", "gather", "index", "index_select", "nll_loss_forward"})
"""Ops that read only as much of their first operand as they give."""
