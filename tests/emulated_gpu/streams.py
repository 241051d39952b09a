"""Side streams, on which a copy happens as late as CUDA would allow: when something waits for it.

New memory holds NaN, so reading a copy's target too early spoils the result, and so does
overwriting its source. Other ops on a side stream run at once.
"""

from collections import deque
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated_gpu.syncs import note_sync

__name__ = "torch.cuda.streams.emulated"

_streams = []


class Event:
    """Stands after the copies that a stream has queued so far."""

    def __init__(self, stream):
        self.stream, self.count = stream, stream.queued

    def reach(self):
        while self.stream.queued - len(self.stream.work) < self.count:
            self.stream.work.popleft()()


class Stream:
    def __init__(self, device=None, is_default=False):
        self.is_default, self.work, self.queued = is_default, deque(), 0
        _streams.append(self)

    def queue(self, work):
        if self.is_default:
            return work()
        self.work.append(work)
        self.queued += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.queue(event.reach)

    def wait_stream(self, stream):
        self.wait_event(Event(stream))

    def synchronize(self):
        Event(self).reach()
        note_sync("synchronize")


class _Deferring(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.copy_.default or args[2:] != (True,):
            return op(*args, **kwargs or {})
        self.stream.queue(lambda: op(*args))
        return args[0]


def on_stream(stream):
    return nullcontext() if stream is None or stream.is_default else _Deferring(stream)


def synchronize(*_):
    for stream in _streams:
        Event(stream).reach()
    note_sync("synchronize")


DEFAULT = Stream(is_default=True)
