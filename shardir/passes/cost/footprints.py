"""The memory that each kind of op takes, as the eager back end runs it."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.kernels import ACCUMULATE, TAKE_ANY_STRIDES
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost.heap import GATHERED, GRADIENTS, Allocation, Heap, Storage, lasting
from shardir.passes.cost.programs import largest_bytes, largest_shape
from shardir.passes.cost.strides import dense_strides, order_of, view_strides

_TOKENS_BEFORE_HEADS = (0, 2, 1, 3)


def of_aten(heap: Heap, op: AtenOp) -> list[Storage]:
    name, first = op.name.removeprefix("aten."), op.results[0]
    if op.definition.view:
        return [_view(heap, op, result) for result in op.results]
    if name == "to" and op.operands[0].type == first.type:
        return [heap[op.operands[0]]]
    if name == "to" and is_stored(first):
        return [lasting(first)]
    if name == "to" or (op.is_pointwise and len(op.results) == 1):
        return [_spare(heap, op, op.operands) or heap.new(first, _order_like(heap, op))]
    if name in ACCUMULATE:
        return [_spare(heap, op, op.operands[:1]) or heap.new(first, is_copy=True)]
    if name in ("attention", "attention_backward"):
        order = _order_like(heap, op) if name == "attention" else _TOKENS_BEFORE_HEADS
        return [heap.new(x, order if len(largest_shape(x)) == 4 else None) for x in op.results]
    for operand in () if name in TAKE_ANY_STRIDES else op.operands:
        heap.contiguous(operand)
    if name == "_fused_rms_norm_backward":  # on the CPU it is several kernels, which compute in fp32
        heap.allocate(2 * largest_bytes(first) * (2 if tensor_of(first).dtype in ("f16", "bf16") else 1))
    return [heap.new(result) for result in op.results]


def of_update(heap: Heap, op: FusedUpdateOp) -> list[Storage]:
    """State is updated in place. Gradients are made contiguous, and as wide as their parameters."""
    for parameter, gradient, *_ in op.rows:
        if tensor_of(gradient).dtype != tensor_of(parameter).dtype or not heap.is_contiguous(gradient):
            heap.allocate(largest_bytes(parameter), GRADIENTS, is_copy=True)
    return [lasting(result) for result in op.results]


def of_local_collective(heap: Heap, op: ops.CollectiveOp) -> list[Storage]:
    """A slice of an intermediate is copied, so that the rest can go."""
    if len(op.operands) != len(op.results):
        return [heap.new(result) for result in op.results]
    storages = []
    for operand, result in zip(op.operands, op.results, strict=True):
        if operand.type == result.type:
            storages.append(heap[operand])
        elif isinstance(op, ops.SliceOp) and not heap[operand].allocation.bytes:
            storages.append(heap[operand]._replace(dense=False))
        else:
            storages.append(heap.new(result, is_copy=True))
    return storages


def of_exchange(heap: Heap, op: ExchangeOp) -> list[Storage]:
    """What it sends is packed into a buffer of its own."""
    if op.axes:
        heap.keep(heap.allocate(largest_bytes(op.operands[0]), is_copy=True), _done(heap, op))
    return [heap.new(result) for result in op.results]


def of_communication(
    heap: Heap, op: ops.CommunicationOp, bucket: Allocation | None, pack_limit: float
) -> list[Storage]:
    """`bucket` is the buffer of an all-reduce, if products have written into it already."""
    if isinstance(op, ops.SendOp):
        heap.take(op, op.operands[0])
        return [lasting(result) for result in op.results]
    if len(op.operands) != len(op.results):
        return [heap.new(result) for result in op.results]
    if isinstance(op, ops.AllReduceOp | ops.BroadcastOp):
        return [heap.take(op, op.operands[0])] if len(op.results) == 1 else _in_one_buffer(heap, op.results, bucket)
    sizes = [max(map(largest_bytes, pair)) for pair in zip(op.operands, op.results, strict=True)]
    small = [index for index, size in enumerate(sizes) if size <= pack_limit]
    storages: dict[int, Storage] = {}
    for batch in filter(None, [small, *([index] for index, size in enumerate(sizes) if size > pack_limit)]):
        storages.update(zip(batch, _transfer(heap, op, batch), strict=True))
    return [storages[index] for index in range(len(sizes))]


def is_stored(value: SSAValue) -> bool:
    """Whether the value goes to a state, whose memory it can be made in."""
    return any(
        isinstance(user := use.operation, StoreOp)
        or (isinstance(user, ops.WaitOp) and is_stored(user.results[use.index]))
        for use in value.uses
    )


def _transfer(heap: Heap, op: ops.CommunicationOp, batch: Sequence[int]) -> list[Storage]:
    """An all-gather, a reduce-scatter or an all-to-all, whose buffers have each rank's part in turn."""
    operands, results, done = [op.operands[i] for i in batch], [op.results[i] for i in batch], _done(heap, op)
    is_gather = isinstance(op, ops.AllGatherOp)
    kind = GATHERED if is_gather else heap.kind_of(results[0])
    is_flat = len(batch) == 1 and not isinstance(op, ops.AllToAllOp) and _lies_in_order(*op.layouts[batch[0]])
    if len(batch) == 1 and (is_gather or is_flat):
        heap.keep(heap.contiguous(operands[0]).allocation, done)
    else:
        heap.keep(heap.allocate(sum(map(largest_bytes, operands)), kind, is_copy=True), done)
    if isinstance(op, ops.ReduceScatterOp):
        return _in_one_buffer(heap, results, None, is_copy=False)
    if not is_flat:
        heap.keep(heap.allocate(sum(map(largest_bytes, results)), kind, is_copy=True), done)
    # A result that must be unpacked exists only from the wait on.
    sizes = [0 if is_gather and is_stored(result) else largest_bytes(result) for result in results]
    made = (heap.allocate(size, kind) if is_flat else heap.allocate_at(done, size, kind) for size in sizes)
    return [Storage(x, dense_strides(largest_shape(result))) for x, result in zip(made, results, strict=True)]


def _in_one_buffer(
    heap: Heap, values: Sequence[SSAValue], buffer: Allocation | None, is_copy: bool = True
) -> list[Storage]:
    buffer = buffer or heap.allocate(sum(map(largest_bytes, values)), heap.kind_of(values[0]), is_copy=is_copy)
    return [Storage(buffer, dense_strides(largest_shape(value)), dense=len(values) == 1) for value in values]


def _lies_in_order(source: Layout, target: Layout) -> bool:
    """Whether the ranks' parts are consecutive stretches of the tensor that they make up."""
    for old, new in zip(source.dims, target.dims, strict=True):
        if old != new:
            return len(old) == 1 or (len(old) == len(new) == 2 and not algebra.axes_of((*old[1:], *new[1:])))
        if algebra.size_of(old) != 1:
            return False
    return True


def _done(heap: Heap, op: ops.CommunicationOp | ExchangeOp) -> int:
    return max(map(heap.last_use, op.results)) if op.is_async else heap.position


def _view(heap: Heap, op: AtenOp, result: SSAValue) -> Storage:
    allocation, strides, dense = heap[op.operands[0]]
    found = view_strides(op, largest_shape(op.operands[0]), strides, largest_shape(result))
    if found is None:
        return heap.new(result, is_copy=True)
    return Storage(allocation, found, dense and largest_bytes(result) == largest_bytes(op.operands[0]))


def _spare(heap: Heap, op: Operation, candidates: Sequence[SSAValue]) -> Storage | None:
    like = (value for value in candidates if value.type == op.results[0].type)
    return next((heap[value] for value in like if heap.can_overwrite(op, value)), None)


def _order_like(heap: Heap, op: Operation) -> list[int] | None:
    """A result lies in memory as the first operand of its shape does."""
    shape = tensor_of(op.results[0]).shape
    strides = (heap[value].strides for value in op.operands if tensor_of(value).shape == shape)
    return next((order_of(found) for found in strides if 0 not in found), None)
