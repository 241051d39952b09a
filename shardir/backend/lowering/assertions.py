"""Lowers `aten.assert`."""

from functools import partial

from torch import Tensor

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.host_values import on_host
from shardir.dialects.aten import OPS
from shardir.dialects.aten.assertions import error_named
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import position_of
from shardir.interop.private.checks import assert_on_device


@lowering(OPS["assert"])
def _assert(e: Emitter, op: AtenOp) -> Lowered:
    (condition,) = op.operands
    is_on_gpu = e.env.device.type != "cpu"
    if is_on_gpu and e.is_recorded:  # a CUDA graph cannot wait for a value
        e.opaque(partial(assert_on_device, message=message_of(op)), condition)
    else:
        value = on_host(e, condition) if is_on_gpu else condition
        e.opaque(partial(_check, op.arg("error"), message_of(op)), value)
    e.share(op.results[0], condition)
    return e[condition]


def message_of(op: AtenOp) -> str:
    """Returns what a failed assertion says, with the line of the model's check."""
    where = position_of(op)
    return f"{where}: {op.arg('message')}" if where else op.arg("message")


def _check(error: str, message: str, condition: Tensor) -> None:
    if not condition:
        raise (error_named(error) or RuntimeError)(message)
