"""Keeps a `memory_limit` across the programs of a broken call, and the Python between them.

No one program sees such a call, and what its Python will do next is unknown. So each program must
fit beside the model's state and the tensors that Python holds. The activations that earlier
programs keep for their backward passes stay as long as there is room. Then the oldest are dropped,
and those programs run again in the backward pass. Only if that is not enough is state offloaded.
"""

import gc
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardir.dialects.offload import OFFLOAD_LEVELS
from shardir.frontend.tracing.calls import TracedCall
from shardir.interop.private.autograd import is_in_backward
from shardir.options.definitions import Options
from shardir.session.autograd.invocation import Invocation
from shardir.session.breaks.held_by_python import HeldByPython
from shardir.session.breaks.paused_calls import PausedCalls, footprint_of
from shardir.session.breaks.state_bytes import StateBytes
from shardir.session.compiler import on_every_rank
from shardir.session.model_session import ModelSession, Prepared
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode, SourceModel
from shardir.support.errors import MemoryLimitError

_COPIES_IN_BACKWARD = 2
"""The backward pass of one of Python's ops holds the gradients of its result and its operand."""
_ROOM_TO_GROW = 2
"""Python is left this many times what it has needed before, since batches vary."""


@dataclass
class Share:
    """One call of a program, with the bytes that are left for it and its own state."""

    source: SourceModel
    traces: TraceCache
    call: TracedCall
    room: int = 0


class Budget:
    """One model's limit. It acts from the first broken call that trains. All ranks decide alike."""

    def __init__(self, session: ModelSession, options: Options) -> None:
        self.python = HeldByPython()
        self.paused = PausedCalls()
        self._session = session
        self._options = options
        self._limit = options.memory_limit or 0
        # A CPU's memory is the host's.
        self._chooses_offload = options.chooses_offload and session.world.device.type != "cpu"
        self._state: StateBytes
        self._by_python = 0
        """The most that any rank's Python held when the ranks last compared."""
        self._for_python = 0
        """The most that Python has ever added between two programs, with its backward pass."""
        self._has_seen_a_call = False
        self._has_refused = False

    @property
    def is_on(self) -> bool:
        return self._session.programs.has_parts

    @contextmanager
    def counting(self, is_outermost: bool) -> Generator[None]:
        """Counts what the Python in the block holds, and raises if that is too much. Collective."""
        if not self._limit or not torch.is_grad_enabled():
            yield
            return
        if not self.is_on:
            self._start()
        if is_outermost and self._has_refused:
            self._has_refused = False
            gc.collect()  # the error's traceback is in a cycle, and keeps that call's tensors
        before = self._session.state.offloaded, self._for_python, self.python.largest
        try:
            with self.python.watching():
                yield
            if is_outermost:
                self._finish_call()
        except MemoryLimitError:
            if is_outermost:  # a refused batch must not count against the later ones
                offloaded, self._for_python, self.python.largest = before
                self._offload(offloaded)
                self._has_refused = True
            raise

    def share_for(self, source: SourceModel, traces: TraceCache, call: TracedCall) -> Share:
        """Returns what the limit leaves for a call of `source`. Collective."""
        self._take_stock()
        share = Share(source, traces, call)
        while (room := self._room_for(share)) <= 0:
            if not self._offload_more():
                raise self._refusal(self._state.total + self._by_python)
        return replace(share, room=room)

    def prepare(self, share: Share, selection: Selection, batch: Any, mode: Mode) -> Prepared:
        """Does `ModelSession.prepare` within a share, which offloading may enlarge."""
        while True:
            try:
                return self._prepare_within(share, selection, batch, mode)
            except MemoryLimitError as error:
                if not self._offload_more():
                    left = f"of the model's {self._limit:,} bytes, {share.room:,} are left"
                    message = f"{left} for this program, and {error.message}"
                    raise MemoryLimitError(message, error.where) from None
            share.room = self._room_for(share)
            selection = self._select(share, batch, mode)

    def before_run(self, invocation: Invocation, share: Share) -> None:
        """Drops earlier calls' activations until a program fits into its share."""
        self.paused.keep_at_most(share.room - footprint_of(invocation.executable).peak)

    def after_run(self, invocation: Invocation, tensors: object) -> None:
        """Notes a call that has run, with the tensors that it took and gave."""
        self.python.add(tensors)
        self.paused.add(invocation)
        free = self._limit - self._state.total - self._by_python - _ROOM_TO_GROW * self._for_python
        # Until one call has ended, nothing says how much Python will need.
        self.paused.keep_at_most(free if self._has_seen_a_call else 0)

    def _start(self) -> None:
        """Drops any earlier program, which has chosen ZeRO and offload as if it were alone."""
        session = self._session
        session.programs.plan_again(session.programs.held, self._options)
        session.programs.has_parts = True
        if self._chooses_offload:
            states = {kinds: StateBytes(session, kinds) for kinds in OFFLOAD_LEVELS}
            fitting = (kinds for kinds, state in states.items() if state.total < self._limit)
            self._offload(next(fitting, OFFLOAD_LEVELS[-1]))

    def _room_for(self, share: Share) -> int:
        module = share.source.model
        names = self._session.live.names
        states = {names.get(id(each), "") for each in (*module.parameters(), *module.buffers())}
        own = self._state.of(states, share.call.parameters)
        return self._limit - self._state.total + own - self._by_python

    def _prepare_within(
        self, share: Share, selection: Selection, batch: Any, mode: Mode
    ) -> Prepared:
        """Returns a trace's program, which is compiled again if it has outgrown its room."""
        session = self._session
        share.source.options = replace(share.source.options, memory_limit=share.room)
        if session.programs.has(selection.guard.digest):
            prepared = session.prepare(share.traces, selection, batch, mode)
            if footprint_of(prepared.executable).peak <= share.room:
                return prepared
            session.programs.drop(prepared.selection.guard.digest)
            selection = self._select(share, batch, mode)
        assert selection.traced is not None
        selection.traced.options = replace(selection.traced.options, memory_limit=share.room)
        return session.prepare(share.traces, selection, batch, mode)

    def _select(self, share: Share, batch: Any, mode: Mode) -> Selection:
        return on_every_rank(self._session.world, lambda: share.traces.select(batch, mode))

    def _finish_call(self) -> None:
        self._take_stock()
        self._has_seen_a_call = True
        while (needed := self._needed_after_call()) > self._limit:
            if not self._offload_more():
                raise self._refusal(needed)
        self.paused.keep_at_most(self._limit - needed)

    def _needed_after_call(self) -> int:
        """Returns the bytes that Python's backward pass and the update need, with the state."""
        in_backward = self._by_python + _COPIES_IN_BACKWARD * self.python.largest
        return self._state.total + max(in_backward, self._state.fetched)

    def _take_stock(self) -> None:
        """Takes the most that any rank holds, since each frees its tensors in its own time."""
        python = self.python
        growth = python.most - self._by_python + _COPIES_IN_BACKWARD * python.largest
        own = python.bytes, growth, python.largest, self.paused.waiting()
        held, grown, largest, waits = zip(*self._session.world.all_gather_object(own), strict=True)
        self._by_python = max(held)
        self._for_python = max(self._for_python, *grown)
        python.largest = max(largest)
        python.most = python.bytes
        self.paused.forget_all_but(set().union(*waits))
        self._state = StateBytes(self._session, self._session.state.offloaded)

    def _offload_more(self) -> bool:
        """Offloads the next kind of state, and returns whether there was one."""
        offloaded = self._session.state.offloaded
        if not self._chooses_offload or offloaded == OFFLOAD_LEVELS[-1] or is_in_backward():
            return False
        self._offload(OFFLOAD_LEVELS[OFFLOAD_LEVELS.index(offloaded) + 1])
        return True

    def _offload(self, kinds: tuple[str, ...]) -> None:
        if kinds != self._session.state.offloaded:
            self.paused.drop_all()  # their programs expect the state where it is now
            with self.python.not_watching():
                self._session.programs.offload(kinds)
            self._state = StateBytes(self._session, kinds)

    def _refusal(self, needed: int) -> MemoryLimitError:
        return MemoryLimitError(
            f"this call does not fit memory_limit={self._limit:,} bytes: the model's state and the "
            f"Python that cannot be traced need {needed:,} bytes a device. What would help: a "
            "smaller batch, more devices, or mending what keeps the call from being traced"
        )
