"""Lowers the copies to and from the host to calls of `host_link.py`."""

from torch import fx

from shardir.backend import host_link
from shardir.backend.lowering.collectives import arrived, finished
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.offload import FetchOp, HostCopy, OffloadOp


@lowering(FetchOp)
def _fetch(e: Emitter, op: FetchOp) -> Lowered:
    return _result(e, op, e.call(host_link.fetch, op.input))


@lowering(OffloadOp)
def _offload(e: Emitter, op: OffloadOp) -> Lowered:
    into = e.destination(op.result, arrived(op.result))
    if op.is_async:
        e.share(op.result, op.input)  # nothing may overwrite that until the wait
    return _result(e, op, e.call(host_link.offload, op.input, into))


def _result(e: Emitter, op: HostCopy, pending: fx.Node) -> Lowered:
    return pending if op.is_async else finished(e, pending, 1)
