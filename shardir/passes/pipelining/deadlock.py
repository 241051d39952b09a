"""Checks that the messages between stages cannot deadlock. `verify-sharding` runs it.

It assumes the worst: that every transfer blocks until all its ranks have reached it.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from shardir.dialects.dist.collectives import CommunicationOp, RecvOp
from shardir.dialects.dist.mesh import Coords, grid
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.support.errors import ShardirError

Event = TypeVar("Event", bound=Hashable)


class _Transfer(NamedTuple):
    """One run of a communication op."""

    op: CommunicationOp
    microbatch: int | None

    @property
    def rendezvous(self) -> Hashable:
        """A key that the parties of this transfer share. A send and its receive have the same."""
        op = self.op.operands[0].owner if isinstance(self.op, RecvOp) else self.op
        return op, self.microbatch


def stuck(queues: Sequence[Sequence[Event]]) -> dict[int, int]:
    """Returns the parties that never finish, each with the position at which it waits.

    `queues` has each party's events in order. An event happens only once every party that lists it
    has reached it.
    """
    members = defaultdict[Event, list[int]](list)
    for party, queue in enumerate(queues):
        for event in queue:
            members[event].append(party)
    missing = {event: len(parties) for event, parties in members.items()}
    positions = [0] * len(queues)
    running = deque(range(len(queues)))
    while running:
        party = running.popleft()
        if positions[party] == len(queues[party]):
            continue
        event = queues[party][positions[party]]
        missing[event] -= 1
        if not missing[event]:
            for member in members[event]:
                positions[member] += 1
            running.extend(members[event])
    return {
        party: position for party, position in enumerate(positions) if position < len(queues[party])
    }


def check_progress(function: FuncOp, functions: Mapping[str, FuncOp]) -> None:
    """Raises if the function's sends and receives can deadlock, and says who waits for what."""
    transfers = list(_transfers(function, functions))
    if not any(isinstance(transfer.op, RecvOp) for transfer in transfers):
        return
    slices, queues = _queues_by_slice(transfers)
    waiting = stuck([[transfer.rendezvous for transfer in queue] for queue in queues])
    waits = [(slices[party], queues[party][position]) for party, position in waiting.items()]
    if waits:
        _, first = waits[0]
        described = ", while ".join(_describe(*wait) for wait in waits[:4])
        raise error_at(
            first.op,
            f"the ranks can deadlock: {described}; "
            "receive in the order of sending, and before any other transfer between those ranks",
        )


def _queues_by_slice(transfers: Sequence[_Transfer]) -> tuple[list[Coords], list[list[_Transfer]]]:
    """Returns the slices of the mesh, and the transfers between slices that each takes part in.

    A slice counts as one party, since its ranks all run the same ops in the same order.
    """
    ops = {transfer.op for transfer in transfers}
    axes = sorted({axis for op in ops for layout in op.layouts[0] for axis, _ in layout.at})
    between_slices = [op for op in ops if not set(axes).isdisjoint(op.axes)]
    slices = list[Coords](grid(axes))
    queues = []
    for coords in slices:
        own = {op for op in between_slices if op.runs_on(coords)}
        queues.append([transfer for transfer in transfers if transfer.op in own])
    return slices, queues


def _transfers(function: FuncOp, functions: Mapping[str, FuncOp]) -> Iterator[_Transfer]:
    """Yields the transfers of all ranks in order, with calls inlined and schedules unrolled."""

    @cache
    def collectives(op: Operation) -> list[CommunicationOp]:
        if not isinstance(op, CallOp):
            return [op] if isinstance(op, CommunicationOp) else []
        inner = list(functions[op.callee.root_reference.data].body.block.ops)
        for other in inner:
            if isinstance(other, CallOp | ScheduleOp):
                raise error_at(other, "a called function may hold no call or schedule of its own")
        return [other for other in inner if isinstance(other, CommunicationOp)]

    for op in function.body.block.ops:
        if isinstance(op, ScheduleOp):
            try:
                unrolled = list(op.unrolled())
            except ShardirError as error:
                raise error_at(op, f"the schedule would deadlock: {error.message}") from None
            for step, microbatch in unrolled:
                yield from (_Transfer(inner, microbatch) for inner in collectives(step))
        elif isinstance(op, CallOp | CommunicationOp):
            yield from (_Transfer(inner, None) for inner in collectives(op))


def _describe(coords: Coords, transfer: _Transfer) -> str:
    source, target = transfer.op.layouts[0]
    where = ", ".join(f"{name} = {index}" for name, index in coords.items())
    which = "" if transfer.microbatch is None else f" for microbatch {transfer.microbatch}"
    return f"[{where}] waits in {transfer.op.name} ({source} to {target}){which}"
