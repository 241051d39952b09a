"""The pass that hides the copies to and from the host behind computation."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.blocks.stacks import LoopBeginOp, LoopEndOp
from shardir.dialects.builder import Builder
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import WaitOp
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import steps_of
from shardir.dialects.offload import FetchOp, HostCopy, OffloadOp
from shardir.dialects.settings import options_of
from shardir.passes.dataflow import consumers
from shardir.passes.overlapping.buckets import default_in_flight
from shardir.passes.overlapping.shrinking import order_within
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class OverlapCopies(ModulePass):
    """Starts each `dist.fetch` early, and waits for each `dist.offload` late.

    Runs after `offload-state`. `in_flight_bytes` bounds the device memory of what is fetched ahead,
    and that of what is still leaving: by default about four typical tensors each. Both shrink if the
    predicted peak would exceed `memory_limit`. No copy is in flight at a `dist.yield`, or when a function returns.
    """

    name = "overlap-copies"

    in_flight_bytes: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if (self.in_flight_bytes or 0) < 0:
            raise ShardirError("overlap-copies: in_flight_bytes cannot be negative")
        functions = [function for function in steps_of(op) if _is_untouched(function)]
        order_within(op, functions, options_of(op).memory_limit, partial(self._order, functions))

    def _order(self, functions: Sequence[FuncOp], share: float) -> None:
        for block in (function.body.block for function in functions):
            repetition = Repetition(block)
            sizes = [_bytes(copy) for copy in _copies(block) for _ in range(repetition.count(copy))]
            usual = (
                default_in_flight(sizes) if self.in_flight_bytes is None else self.in_flight_bytes
            )
            _await_offloads_late(block, repetition, int(share * usual))
            _fetch_early(block, repetition, int(share * usual))


def _copies(block: Block) -> list[HostCopy]:
    return [op for op in block.ops if isinstance(op, HostCopy)]


def _is_untouched(function: FuncOp) -> bool:
    """Returns whether there are copies, and nobody has ordered them yet."""
    copies = _copies(function.body.block)
    return bool(copies) and not any(copy.is_async for copy in copies)


def _await_offloads_late(block: Block, repetition: Repetition, limit: int) -> None:
    leaving: deque[OffloadOp] = deque()
    for op in list(block.ops):
        is_store = isinstance(op, StoreOp) and op.value.owner in leaving
        read = {operand.owner for operand in op.operands if not is_store}
        for copy in list(leaving):
            if copy in read or _must_end_by(op, copy, repetition):
                leaving.remove(copy)
                _wait_before(op, copy)
        # Whatever is fetched next must find room, so that is when the oldest copies end.
        while isinstance(op, HostCopy) and sum(map(_bytes, leaving)) > limit:
            _wait_before(op, leaving.popleft())
        if isinstance(op, OffloadOp):
            leaving.append(op)


def _must_end_by(op: Operation, copy: OffloadOp, repetition: Repetition) -> bool:
    """Returns whether a copy may not be in flight at `op`.

    A repeat's copy may last into the next turn of its loop, unless it writes a state in place.
    """
    if isinstance(op, LoopEndOp):
        is_stored = any(isinstance(user, StoreOp) for user in consumers(copy))
        return is_stored or copy not in repetition.stack_of
    return isinstance(op, LoopBeginOp | YieldOp | ScheduleOp) or op.next_op is None


def _fetch_early(block: Block, repetition: Repetition, limit: int) -> None:
    """Starts each fetch where the earliest one was needed that leaves room for it."""
    ops = list(block.ops)
    positions = {op: index for index, op in enumerate(ops)}
    window: deque[tuple[Operation, int]] = deque()  # where fetches may start, with what is ahead
    for op in ops:
        if isinstance(op, LoopEndOp | YieldOp | ScheduleOp):
            window.clear()
        if not isinstance(op, FetchOp) or op.next_op is None:
            continue
        wait = _wait_before(op.next_op, op)
        positions[wait] = positions[op]
        window.append((wait, _bytes(op)))
        while len(window) > 1 and sum(size for _, size in window) - window[0][1] > limit:
            window.popleft()
        source = op.input.owner
        ready = -1 if isinstance(source, LoadOp | Block) else positions[source]
        if op not in repetition.stack_of and op in repetition.loop_of:
            ready = max(ready, positions[repetition.loop_of[op].begin])
        start = next(place for place, _ in window if positions[place] >= ready or place is wait)
        if start is not wait:
            if isinstance(source, LoadOp) and positions[source] > positions[start]:
                positions[source] = positions[start]
                _move(source, before=start)
            _move(op, before=start)


def _wait_before(op: Operation, copy: HostCopy) -> WaitOp:
    """Makes a copy async, with its wait before `op`. A store of its result follows that wait."""
    copy.make_async()
    users = consumers(copy)
    wait = Builder(op, like=copy).insert(WaitOp.build([copy.result], [copy.result.type]))
    copy.result.replace_uses_with_if(wait.results[0], lambda use: use.operation is not wait)
    for store in users:
        if isinstance(store, StoreOp) and store is not op:
            _move(store, before=op)
    return wait


def _move(op: Operation, before: Operation) -> None:
    assert before.parent is not None
    op.detach()
    before.parent.insert_op_before(op, before)


def _bytes(copy: HostCopy) -> int:
    return tensor_of(copy.result).max_bytes
