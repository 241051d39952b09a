"""The memory that each kind of op takes, as the eager back end runs it.

Each `of_...` function allocates an op's buffers on the heap, and returns where its results lie.
They mirror the back end's choices of in-place kernels and copies, and must change when those do.
"""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.kernels import ACCUMULATE, TAKE_ANY_STRIDES
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.halo import HaloBase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.offload import FetchOp, HostCopy
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost.heap import GATHERED, GRADIENTS, Allocation, BufferView, Heap, lasting
from shardir.passes.cost.programs import largest_bytes, largest_shape
from shardir.passes.cost.strides import dense_strides, order_of, view_strides

_TOKENS_BEFORE_HEADS = (0, 2, 1, 3)
"""The order in memory of the dims of attention's gradients."""


def of_aten(heap: Heap, op: AtenOp) -> list[BufferView]:
    """Allocates for an `aten` op. Views take nothing, and many ops overwrite a spare operand."""
    name = op.name.removeprefix("aten.")
    first = op.results[0]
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
    if name not in TAKE_ANY_STRIDES:
        for operand in op.operands:
            heap.contiguous(operand)
    if name == "_fused_rms_norm_backward" and tensor_of(first).dtype in ("f16", "bf16"):
        # The CPU's kernel takes both operands in fp32, and gives its result so.
        heap.allocate(3 * 2 * largest_bytes(first))
    return [heap.new(result) for result in op.results]


def of_update(heap: Heap, op: FusedUpdateOp) -> list[BufferView]:
    """Allocates for an optimizer's update, which writes its state in place.

    Gradients are made contiguous, and as wide as their parameters.
    """
    for parameter, gradient, *_ in op.rows:
        needs_cast = tensor_of(gradient).dtype != tensor_of(parameter).dtype
        if needs_cast or not heap.is_contiguous(gradient):
            heap.allocate(largest_bytes(parameter), GRADIENTS, is_copy=True)
    # One that was fetched from the host is updated in that copy.
    return [heap[old] for parameter, _, *slots in op.rows for old in (parameter, *slots)]


def of_host_copy(heap: Heap, op: HostCopy) -> list[BufferView]:
    """Allocates for a copy to or from the host, whose memory does not count."""
    if isinstance(op, FetchOp):
        return [heap.new(op.result)]
    heap.keep(heap[op.input].allocation, _done(heap, op))
    return [lasting(op.result)]


def of_local_collective(heap: Heap, op: ops.CollectiveOp) -> list[BufferView]:
    """Allocates for a step of a reshard that sends nothing.

    A slice of state is a view. A slice of an intermediate is copied, so that the rest can go.
    """
    if len(op.operands) != len(op.results):
        return [heap.new(result) for result in op.results]
    views = []
    for operand, result in zip(op.operands, op.results, strict=True):
        if operand.type == result.type:
            views.append(heap[operand])
        elif isinstance(op, ops.SliceOp) and not heap[operand].allocation.bytes:
            views.append(heap[operand]._replace(dense=False))
        else:
            views.append(heap.new(result, is_copy=True))
    return views


def of_exchange(heap: Heap, op: ExchangeOp) -> list[BufferView]:
    """Allocates for an exchange, which packs what it sends into a buffer of its own."""
    if op.axes:
        packed = 2 * op.sent_bytes if isinstance(op, HaloBase) else largest_bytes(op.operands[0])
        heap.keep(heap.allocate(packed, is_copy=True), _done(heap, op))
    return [heap.new(result) for result in op.results]


def of_communication(
    heap: Heap, op: ops.CommunicationOp, bucket: Allocation | None, pack_limit: float
) -> list[BufferView]:
    """Allocates for a collective or a message.

    `bucket` is the buffer of an all-reduce, if products have written into it already. Tensors of at
    most `pack_limit` bytes travel together, and each larger one alone.
    """
    if isinstance(op, ops.SendOp):
        heap.take(op, op.operands[0])
        return [lasting(result) for result in op.results]
    if len(op.operands) != len(op.results):
        return [heap.new(result) for result in op.results]
    if isinstance(op, ops.AllReduceOp | ops.BroadcastOp):
        if len(op.results) == 1:
            return [heap.take(op, op.operands[0])]
        return _in_one_buffer(heap, op.results, bucket)
    sizes = [max(map(largest_bytes, pair)) for pair in zip(op.operands, op.results, strict=True)]
    small = [index for index, size in enumerate(sizes) if size <= pack_limit]
    large = [[index] for index, size in enumerate(sizes) if size > pack_limit]
    views: dict[int, BufferView] = {}
    for batch in filter(None, [small, *large]):
        views.update(zip(batch, _transfer(heap, op, batch), strict=True))
    return [views[index] for index in range(len(sizes))]


def is_stored(value: SSAValue) -> bool:
    """Returns whether a value goes to a state, whose memory it can be made in."""
    for use in value.uses:
        user = use.operation
        if isinstance(user, StoreOp):
            return True
        if isinstance(user, ops.WaitOp) and is_stored(user.results[use.index]):
            return True
    return False


def _transfer(heap: Heap, op: ops.CommunicationOp, batch: Sequence[int]) -> list[BufferView]:
    """Allocates for the tensors at `batch` of an all-gather, a reduce-scatter or an all-to-all.

    Their buffers have each rank's part in turn. Unless a tensor is flat, and so lies that way
    already, it is packed before and unpacked after.
    """
    operands = [op.operands[i] for i in batch]
    results = [op.results[i] for i in batch]
    done = _done(heap, op)
    is_gather = isinstance(op, ops.AllGatherOp)
    kind = GATHERED if is_gather else heap.kind_of(results[0])
    is_alone = len(batch) == 1
    is_all_to_all = isinstance(op, ops.AllToAllOp)
    is_flat = is_alone and not is_all_to_all and _lies_in_order(*op.layouts[batch[0]])
    if is_alone and (is_gather or is_flat):
        heap.keep(heap.contiguous(operands[0]).allocation, done)
    elif not is_gather:  # which packs straight into the buffer that it fills
        heap.keep(heap.allocate(sum(map(largest_bytes, operands)), kind, is_copy=True), done)
    if isinstance(op, ops.ReduceScatterOp):
        return _in_one_buffer(heap, results, None, is_copy=False)
    if not is_flat:
        heap.keep(heap.allocate(sum(map(largest_bytes, results)), kind, is_copy=True), done)
    # A result that must be unpacked exists only from the wait on.
    start = heap.position if is_flat else done
    views = []
    for result in results:
        size = 0 if is_gather and is_stored(result) else largest_bytes(result)
        allocation = heap.allocate_at(start, size, kind)
        views.append(BufferView(allocation, dense_strides(largest_shape(result))))
    return views


def _in_one_buffer(
    heap: Heap, values: Sequence[SSAValue], buffer: Allocation | None, is_copy: bool = True
) -> list[BufferView]:
    """Lays values side by side in `buffer`, or in a new one."""
    if buffer is None:
        size = sum(map(largest_bytes, values))
        buffer = heap.allocate(size, heap.kind_of(values[0]), is_copy=is_copy)
    is_dense = len(values) == 1
    return [BufferView(buffer, dense_strides(largest_shape(value)), is_dense) for value in values]


def _lies_in_order(source: Layout, target: Layout) -> bool:
    """Returns whether the ranks' parts are consecutive stretches of the tensor they make up."""
    for old, new in zip(source.dims, target.dims, strict=True):
        if old != new:
            minor_is_whole = not algebra.axes_of((*old[1:], *new[1:]))
            return len(old) == 1 or (len(old) == len(new) == 2 and minor_is_whole)
        if algebra.size_of(old) != 1:
            return False
    return True


def _done(heap: Heap, op: ops.CommunicationOp | ExchangeOp | HostCopy) -> int:
    """Returns the position at which a transfer has ended: that of its wait, if it has one."""
    return max(map(heap.last_use, op.results)) if op.is_async else heap.position


def _view(heap: Heap, op: AtenOp, result: SSAValue) -> BufferView:
    allocation, strides, dense = heap[op.operands[0]]
    found = view_strides(op, largest_shape(op.operands[0]), strides, largest_shape(result))
    if found is None:
        return heap.new(result, is_copy=True)
    covers_operand = largest_bytes(result) == largest_bytes(op.operands[0])
    return BufferView(allocation, found, dense and covers_operand)


def _spare(heap: Heap, op: Operation, candidates: Sequence[SSAValue]) -> BufferView | None:
    """Returns the first of `candidates` that the op can write its result into."""
    like = (value for value in candidates if value.type == op.results[0].type)
    return next((heap[value] for value in like if heap.can_overwrite(op, value)), None)


def _order_like(heap: Heap, op: Operation) -> list[int] | None:
    """Returns the order of a result's dims in memory: that of the first operand of its shape."""
    shape = tensor_of(op.results[0]).shape
    strides = (heap[value].strides for value in op.operands if tensor_of(value).shape == shape)
    return next((order_of(found) for found in strides if 0 not in found), None)
