"""Keeps a `memory_limit` across the programs of a broken call, and the Python between them.

No one program sees such a call, and what its Python will do next is unknown. So each program must
fit beside the model's state and the tensors that Python holds. The activations that earlier
programs keep for their backward passes stay as long as there is room. Then the oldest are dropped,
and those programs run again in the backward pass.
"""

import math
import weakref
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch

from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.layout import Layout
from shardir.frontend.tracing.calls import TracedCall
from shardir.options.definitions import Options
from shardir.passes.cost import estimate
from shardir.passes.cost.heap import ACTIVATIONS, GATHERED
from shardir.runtime.executable import Executable
from shardir.session.autograd.invocation import Invocation
from shardir.session.breaks.held_by_python import HeldByPython
from shardir.session.compiler import on_every_rank
from shardir.session.model_session import ModelSession, Prepared
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode, SourceModel
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError

_COPIES_IN_BACKWARD = 2
"""The backward pass of one of Python's ops holds the gradients of its result and its operand."""
_ROOM_TO_GROW = 2
"""Python is left this many times what it has needed before, since batches vary."""


class Footprint(NamedTuple):
    """A program's predicted bytes: the most at once, and those that wait for its backward pass."""

    peak: int
    kept: int


class Budget:
    """One model's limit. It acts from the first broken call that trains. All ranks decide alike."""

    def __init__(self, session: ModelSession, options: Options) -> None:
        self.python = HeldByPython()
        self.dropped = 0
        """How many calls have had to drop their activations."""
        self._session = session
        self._options = options
        self._limit = options.memory_limit or 0
        self._numbers = count()
        self._paused: dict[int, tuple[weakref.ref[Invocation], int]] = {}
        """Each call that awaits its backward pass, with the bytes that it keeps. Oldest first."""
        self._footprints = weakref.WeakKeyDictionary[Executable, Footprint]()
        self._by_python = 0
        """The most that any rank's Python held when the ranks last compared."""
        self._for_python = 0
        """The most that Python has ever added between two programs, with its backward pass."""
        self._has_seen_a_call = False
        self._weights: dict[str, int] = {}
        self._for_training: dict[str, int] = {}

    @property
    def is_on(self) -> bool:
        return self._session.programs.has_parts

    @contextmanager
    def counting(self, is_outermost: bool) -> Generator[None]:
        """Counts what the Python in the block holds, and raises if that is too much. Collective."""
        if not self._limit or not torch.is_grad_enabled():
            yield
            return
        if not self.is_on:  # any earlier program has chosen its ZeRO stage as if it were alone
            self._session.programs.plan_again(self._session.programs.held, self._options)
            self._session.programs.has_parts = True
        with self.python.watching():
            yield
        if is_outermost:
            self._finish_call()

    def room_for(self, module: torch.nn.Module, call: TracedCall) -> int:
        """Returns the limit for the program of a call, which has `module`'s state. Collective."""
        self._compare_ranks()
        self._weigh_state()
        names = self._session.live.names
        states = {names.get(id(each), "") for each in (*module.parameters(), *module.buffers())}
        own = sum(self._weights.get(name, 0) for name in states)
        own += sum(self._for_training.get(name, 0) for name in call.parameters)
        room = self._limit - self._of_state() + own - self._by_python
        if room <= 0:
            raise self._refusal(self._of_state() + self._by_python)
        return room

    def prepare(
        self,
        room: int,
        source: SourceModel,
        traces: TraceCache,
        selection: Selection,
        batch: Any,
        mode: Mode,
    ) -> Prepared:
        """Does `ModelSession.prepare`, and compiles again if the program has outgrown its room."""
        session = self._session
        # What is offloaded is chosen for all of the state, which no one of these programs has.
        limits: dict[str, Any] = {"memory_limit": room, "offload": ()}
        source.options = replace(source.options, **limits)
        if session.programs.has(selection.guard.digest):
            prepared = session.prepare(traces, selection, batch, mode)
            if self._footprint_of(prepared.executable).peak <= room:
                return prepared
            session.programs.drop(prepared.selection.guard.digest)
            selection = on_every_rank(session.world, lambda: traces.select(batch, mode))
        assert selection.traced is not None
        selection.traced.options = replace(selection.traced.options, **limits)
        try:
            return session.prepare(traces, selection, batch, mode)
        except ShardirError as error:
            if "memory_limit" not in error.message:
                raise
            share = f"of the model's {self._limit:,} bytes, {room:,} are left for this program"
            raise ShardirError(f"{share}, and {error.message}", error.where) from None

    def _footprint_of(self, executable: Executable) -> Footprint:
        if executable not in self._footprints:
            self._footprints[executable] = _predict(executable)
        return self._footprints[executable]

    def before_run(self, invocation: Invocation, room: int) -> None:
        """Drops earlier calls' activations until a program fits into what `room_for` gave."""
        self._keep_at_most(room - self._footprint_of(invocation.executable).peak)

    def after_run(self, invocation: Invocation, tensors: object) -> None:
        """Notes a call that has run, with the tensors that it took and gave."""
        self.python.add(tensors)
        kept = self._footprint_of(invocation.executable).kept
        self._paused[next(self._numbers)] = weakref.ref(invocation), kept
        free = self._limit - self._of_state() - self._by_python - _ROOM_TO_GROW * self._for_python
        # Until one call has ended, nothing says how much Python will need.
        self._keep_at_most(free if self._has_seen_a_call else 0)

    def _finish_call(self) -> None:
        self._compare_ranks()
        self._weigh_state()
        self._has_seen_a_call = True
        in_backward = _COPIES_IN_BACKWARD * self.python.largest
        needed = self._of_state() + self._by_python + in_backward
        if needed > self._limit:
            raise self._refusal(needed)
        self._keep_at_most(self._limit - needed)

    def _compare_ranks(self) -> None:
        """Takes the most that any rank holds, since each frees its tensors in its own time."""
        python = self.python
        waiting = [number for number, (ref, _) in self._paused.items() if _is_waiting(ref())]
        growth = python.most - self._by_python + _COPIES_IN_BACKWARD * python.largest
        own = python.bytes, growth, python.largest, waiting
        held, grown, largest, waits = zip(*self._session.world.all_gather_object(own), strict=True)
        self._by_python = max(held)
        self._for_python = max(self._for_python, *grown)
        python.largest = max(largest)
        python.most = python.bytes
        self._paused = {number: self._paused[number] for number in sorted(set().union(*waits))}

    def _keep_at_most(self, room: int) -> None:
        kept = sum(size for _, size in self._paused.values())
        while self._paused and kept > room:
            ref, size = self._paused.pop(next(iter(self._paused)))
            kept -= size
            self.dropped += 1
            if invocation := ref():
                invocation.drop_activations()

    def _of_state(self) -> int:
        return sum(self._weights.values()) + sum(self._for_training.values())

    def _weigh_state(self) -> None:
        """Finds the bytes of each weight, and of its gradient and the optimizer's state for it."""
        state = self._session.state
        programs = self._session.programs
        self._weights = {
            each.name: sum(_elements(held.layout) * held.dtype.itemsize for held in each.entries)
            for each in (*state.weights, *state.constants)
        }
        self._for_training = {}
        for name, tensor in self._session.live.tensors.items():
            if tensor.requires_grad:
                updated = _elements(state.update_layout(name))
                is_scattered = programs.zero is None or programs.zero >= 2
                gradient = updated if is_scattered else _elements(state.entries[name].layout)
                moments = programs.held.moments * updated * max(tensor.itemsize, 4)
                self._for_training[name] = gradient * tensor.itemsize + moments

    def _refusal(self, needed: int) -> ShardirError:
        return ShardirError(
            f"this call does not fit memory_limit={self._limit:,} bytes: the model's state and the "
            f"Python that cannot be traced need {needed:,} bytes a device. What would help: a "
            "smaller batch, more devices, or mending what keeps the call from being traced"
        )


def _is_waiting(invocation: Invocation | None) -> bool:
    return invocation is not None and invocation.keeps_activations


@shape_cache
def _elements(layout: Layout) -> int:
    """Returns the size of the largest shard, which is the first rank's."""
    return math.prod(layout.local_shape(layout.mesh.coords(0)))


def _predict(executable: Executable) -> Footprint:
    cost = estimate(executable.module)
    at_yield = (
        samples[-1][ACTIVATIONS] + samples[-1][GATHERED]
        for memory in cost.memories
        for op, samples in zip(memory.program.entry.body.block.ops, memory.usage, strict=False)
        if isinstance(op, YieldOp)
    )
    return Footprint(cost.peak_bytes, max(at_yield, default=0))
