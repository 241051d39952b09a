"""The proof that messages cannot deadlock: every transfer blocks all who take part, and still all of them finish."""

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
from shardir.errors import ShardirError

Event = TypeVar("Event", bound=Hashable)


class _Turn(NamedTuple):
    op: CommunicationOp
    microbatch: int | None

    @property
    def meeting(self) -> Hashable:
        """A send and its receive are one meeting."""
        return self.op.operands[0].owner if isinstance(self.op, RecvOp) else self.op, self.microbatch


def stuck(queues: Sequence[Sequence[Event]]) -> dict[int, int]:
    """Where each party that never finishes waits, if an event happens only once all who list it have reached it."""
    parties = defaultdict[Event, list[int]](list)
    for party, queue in enumerate(queues):
        for event in queue:
            parties[event].append(party)
    absent = {event: len(members) for event, members in parties.items()}
    places, moving = [0] * len(queues), deque(range(len(queues)))
    while moving:
        if places[party := moving.popleft()] < len(queues[party]):
            absent[event := queues[party][places[party]]] -= 1
            for member in () if absent[event] else parties[event]:
                places[member] += 1
                moving.append(member)
    return {party: place for party, place in enumerate(places) if place < len(queues[party])}


def check_progress(function: FuncOp, functions: Mapping[str, FuncOp]) -> None:
    """Each slice of the mesh is one party, since its ranks all run the same ops in the same order."""
    turns = list(_turns(function, functions))
    ops = dict.fromkeys(turn.op for turn in turns)
    if not any(isinstance(op, RecvOp) for op in ops):
        return
    axes = sorted({axis for op in ops for layout in op.layouts[0] for axis, _ in layout.at})
    parties = list(grid(axes))
    runners = {op: {i for i, coords in enumerate(parties) if op.runs_on(coords)} for op in ops}
    apart = {op for op in ops if not set(axes).isdisjoint(op.axes)}
    queues = [[turn for turn in turns if turn.op in apart and i in runners[turn.op]] for i in range(len(parties))]
    if places := stuck([[turn.meeting for turn in queue] for queue in queues]):
        waits = [(parties[party], queues[party][place]) for party, place in places.items()]
        raise error_at(
            waits[0][1].op,
            f"the ranks can deadlock: {', while '.join(_describe(*wait) for wait in waits[:4])}; "
            "receive in the order of sending, and before any other transfer between those ranks",
        )


def _turns(function: FuncOp, functions: Mapping[str, FuncOp]) -> Iterator[_Turn]:
    @cache
    def collectives(op: Operation) -> list[CommunicationOp]:
        if not isinstance(op, CallOp):
            return [op] if isinstance(op, CommunicationOp) else []
        inner = list(functions[op.callee.root_reference.data].body.block.ops)
        if nested := next((other for other in inner if isinstance(other, CallOp | ScheduleOp)), None):
            raise error_at(nested, "a called function may hold no call or schedule of its own")
        return [other for other in inner if isinstance(other, CommunicationOp)]

    for op in function.body.block.ops:
        if isinstance(op, ScheduleOp):
            try:
                unrolled = list(op.unrolled())
            except ShardirError as error:
                raise error_at(op, f"the schedule would deadlock: {error.message}") from None
            yield from (_Turn(inner, microbatch) for step, microbatch in unrolled for inner in collectives(step))
        elif isinstance(op, CallOp | CommunicationOp):
            yield from (_Turn(inner, None) for inner in collectives(op))


def _describe(coords: Coords, turn: _Turn) -> str:
    source, target = turn.op.layouts[0]
    where = ", ".join(f"{name} = {index}" for name, index in coords.items())
    which = "" if turn.microbatch is None else f" for microbatch {turn.microbatch}"
    return f"[{where}] waits in {turn.op.name} ({source} to {target}){which}"
