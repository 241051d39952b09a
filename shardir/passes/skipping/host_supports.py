"""The rows in which a host value is not zero, as the simplest formula that covers them.

The forward pass may multiply by `mask`, and the backward pass by `mask / mask.sum()`. Both come
out as the rows of `mask`, so that the two passes run on the same rows.
"""

from functools import reduce
from operator import and_

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.passes.skipping.marks import Marks
from shardir.passes.skipping.row_sets import EVERYTHING, NOTHING, HostRows, Nonzero, RowSet

_KEEP_ZEROS = ("aten.view", "aten.permute", "aten.expand", "aten.neg")
_NUMBERS = (bool, int, float)
_CLAMPS = ("aten.clamp", "aten.clamp_min")
_NEGATIONS = ("aten.logical_not", "aten.bitwise_not")
ANDS = ("aten.logical_and", "aten.bitwise_and", "aten.__and__")
_PRODUCTS = ("aten.mul", *ANDS)


def rows_where(marks: Marks, rows: HostRows, zero: int = 0, negated: bool = False) -> RowSet:
    """Returns rows that include all in which an element is not `zero`, or if `negated`, is."""
    op = rows.value.owner
    if isinstance(op, AtenOp) and op.name == "aten.full" and type(op.arg("fill_value")) in _NUMBERS:
        return EVERYTHING if (op.arg("fill_value") == zero) == negated else NOTHING
    if rows.examples is None and rows.positions is None:
        return EVERYTHING
    found = _from_operands(marks, op, rows, zero, negated) if isinstance(op, AtenOp) else None
    return found or RowSet.of(Nonzero(rows, zero, negated))


def _from_operands(
    marks: Marks, op: AtenOp, rows: HostRows, zero: int, negated: bool
) -> RowSet | None:
    def of_operand(index: int, zero: int, negated: bool) -> RowSet | None:
        operand = _operand(marks, op, index, rows)
        return operand and rows_where(marks, operand, zero, negated)

    dtypes = [tensor_of(operand).dtype for operand in op.operands]
    if op.name in _KEEP_ZEROS and (zero == 0 or op.name != "aten.neg"):
        return of_operand(0, zero, negated)
    if _is_always_above(op, zero):  # as labels are above `ignore_index`, once they are clamped
        return NOTHING if negated else EVERYTHING
    if zero != 0:
        return None
    if op.name in _NEGATIONS and dtypes == ["i1"]:
        return of_operand(0, 0, not negated)
    if op.name in ("aten.eq", "aten.ne") and _compares_with_integer(op):
        return of_operand(0, op.arg("other"), negated != (op.name == "aten.eq"))
    if op.name == "aten.to" and (dtypes == ["i1"] or not negated):
        return of_operand(0, 0, negated)
    if negated:
        return None
    # The model may look at a NaN that it has made of a zero. A gradient's would only spread.
    is_float_arithmetic = op.name in ("aten.div", "aten.mul") and is_float(
        tensor_of(op.results[0]).dtype
    )
    if is_float_arithmetic and len(op.operands) == 2 and phase_of(op) == Phase.FORWARD:
        return None
    if op.name == "aten.div" and "self" not in op.attributes:
        return of_operand(0, 0, False)
    if op.name in _PRODUCTS:
        factors = [of_operand(index, 0, False) for index in range(len(op.operands))]
    elif op.name == "aten.masked_fill" and op.arg("value") == 0:
        factors = [of_operand(0, 0, False), of_operand(1, 0, True)]
    else:
        return None
    return reduce(and_, filter(None, factors)) if all(factors) else None


def _is_always_above(op: AtenOp, number: int) -> bool:
    lowest = op.arg("min") if op.name in _CLAMPS and op.arg("max") is None else None
    return len(op.operands) == 1 and type(lowest) is int and number < lowest


def _compares_with_integer(op: AtenOp) -> bool:
    is_integral = not is_float(tensor_of(op.operands[0]).dtype)
    return len(op.operands) == 1 and is_integral and type(op.arg("other")) is int


def _operand(marks: Marks, op: AtenOp, index: int, rows: HostRows) -> HostRows | None:
    """Returns an operand with the places of the result's rows, or None if those are lost."""
    stretches = []
    for stretch in (rows.examples, rows.positions):
        line = stretch and marks.lines.through(op, len(op.operands), stretch)
        if line and not line.is_independent:
            return None
        stretches.append(line.stretches[index] if line else None)
    value = marks.host.original(op.operands[index])
    examples, positions = stretches
    return value and HostRows(value, examples, positions, rows.window if positions else None)
