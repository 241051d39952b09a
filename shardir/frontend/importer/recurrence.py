"""Imports the calls that a trace records for a recurrent layer as the ops of the same names."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor, tensor_type
from shardir.frontend.importer.core import CoreBuilder
from shardir.frontend.importer.rewrites import Args, rewrite
from shardir.frontend.importer.spelling import operands_and_attributes
from shardir.frontend.tracing.recurrence import BACKWARD, FORWARD


@rewrite("shardir.recurrence shardir.recurrence_backward")
def _recurrence(b: CoreBuilder, args: Args, *outs: Tensor) -> Sequence[SSAValue]:
    name, op = ("recurrence_backward", BACKWARD) if "grads" in args else ("recurrence", FORWARD)
    operands, attributes = operands_and_attributes(op, args, None)
    return b.op(name, operands, [tensor_type(*out) for out in outs], **attributes)
