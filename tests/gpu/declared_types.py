"""Compares what each kernel gives with the type that the program declares. They can differ between devices."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from shardir.backend.lowering.auxiliary import stays_between_kernels
from shardir.backend.lowering.emitter import Emitter
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import is_static
from shardir.interop.dtypes import DTYPES


@contextmanager
def checking_results():
    """Adds a check after each op that has a rule, in the steps that are built meanwhile."""
    emit = Emitter.emit

    def emit_checked(e, op):
        emit(e, op)
        for result in op.results if isinstance(op, AtenOp) and not isinstance(op, CallOp) else ():
            declared = tensor_of(result)
            may_be_wider = declared.dtype in ("f16", "bf16") and stays_between_kernels(
                result, e.module
            )
            if is_static(declared.shape) and "ragged" not in op.attributes and not may_be_wider:
                e.call(partial(_check, f"result {result.index} of {op.name}", declared), result)

    with patch.object(Emitter, "emit", emit_checked):
        yield


def _check(what, declared, tensor):
    found = (tuple(tensor.shape), tensor.dtype)
    wanted = (declared.shape, DTYPES[declared.dtype])
    assert found == wanted, f"{what} is {found}, not {wanted}"
