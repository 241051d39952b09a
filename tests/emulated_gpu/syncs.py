"""Counting the calls that would make the host wait for the GPU."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

_PLUMBING = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
_counters = []


@contextmanager
def counting_syncs():
    """Gives a Counter of host syncs, by the op that waited and the innermost line outside torch."""
    _counters.append(Counter())
    try:
        yield _counters[-1]
    finally:
        _counters.pop()


def note_sync(what):
    if not _counters:
        return
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    file = frame.f_code.co_filename.rpartition("site-packages/")[2]
    for counter in _counters:
        counter[what.removeprefix("aten::"), f"{file}:{frame.f_lineno}"] += 1
