"""The `rows` dialect: the ops with which the host chooses the rows that a packed program computes.

They stand in the function `@rows.plan`, after the `aten` ops that it needs. That function takes
the batch, and its results are further arguments of the step. docs/ir.md has an example.

A *set* of rows is booleans of `[examples, length]`, or of `[examples, 1]` for whole examples. A
*table* is integers of such a shape. A *source* is `[parts, count]`, and says which row each slot of
a packed tensor holds, as `example * length + position`. Parts with fewer rows than `count` end in
*fillers*, which must add nothing to a sum: `-2 - row` holds a copy of that row, and -1 anything.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Dialect
from xdsl.irdl import traits_def
from xdsl.traits import Pure

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.base import Op
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import ROW_PLAN, entry_of, row_plan_of
from shardir.dialects.sizes import symbols_in
from shardir.support.errors import ShardirError

NO_ROW = -1
"""In a source, a filler that copies no row. In a table of slots, a row that has no slot."""


class Form(NamedTuple):
    """What an op of the dialect takes and gives. docs/ir.md says what each means."""

    least_operands: int
    most_operands: int | None
    results: int
    attributes: str = ""


_FORMS: Mapping[str, Form] = {
    "nonzero": Form(1, 1, 1, "zero negated start"),
    "picked": Form(1, 1, 1, "start size"),
    "window": Form(0, 0, 1, "start size"),
    "union": Form(0, None, 1),
    "intersection": Form(0, None, 1),
    "any": Form(1, 1, 1),
    "documents": Form(2, 2, 1),
    "reach": Form(2, 3, 1, "is_self is_causal is_finite"),
    "prefixes": Form(3, None, 1, "is_causal"),
    "balance": Form(1, None, 2, "parts costs pair_costs other_cost shared unit moves"),
    "pack": Form(2, 3, 2, "multiple_of least"),
    "grid": Form(0, 1, 1, "by_example start size"),
    "spread": Form(1, 1, 1, "length start size"),
    "lookup": Form(2, 2, 2, "length keeps_fillers"),
    "values": Form(2, 2, 1, "length is_self"),
    "trees": Form(3, 3, 2, "query_length is_self"),
    "branches": Form(4, 4, 4),
}


class RowOp(Op):
    """An op of the `rows` dialect."""

    traits = traits_def(Pure())
    form: ClassVar[Form]

    def check(self) -> None:
        least, most, results, attributes = self.form
        function = self.parent_op()
        if isinstance(function, FuncOp) and function.sym_name.data != ROW_PLAN:
            raise ShardirError(f"this op belongs in @{ROW_PLAN}")
        if len(self.operands) < least or (most is not None and len(self.operands) > most):
            raise ShardirError(f"it cannot take {len(self.operands)} operands")
        if len(self.results) != results or not all(map(is_tensor, (*self.operands, *self.results))):
            raise ShardirError(f"expected {results} results, and only tensors")
        if set(self.args) != set(attributes.split()):
            raise ShardirError(f"its attributes are: {attributes.replace(' ', ', ') or 'none'}")


ROW_OPS: dict[str, type[RowOp]] = {
    name: type(f"rows.{name}", (RowOp,), {"name": f"rows.{name}", "form": form})
    for name, form in _FORMS.items()
}
"""Every op, by its name without the dialect's."""

Rows = Dialect("rows", list(ROW_OPS.values()))


def row_arguments(module: ModuleOp) -> range:
    """Returns the positions of the step's arguments that the row plan gives."""
    plan = row_plan_of(module)
    if plan is None:
        return range(0)
    return range(len(plan.args), len(plan.args) + len(plan.function_type.outputs))


def row_symbols(module: ModuleOp) -> list[str]:
    """Returns the symbols that count slots, and so get their values from the row plan."""
    plan = row_plan_of(module)
    if plan is None:
        return []
    packs = (op for op in plan.body.block.ops if op.name == "rows.pack")
    counts = [tensor_of(op.results[0]).shape[1] for op in packs]
    of_batch = symbols_in([tensor_of(each).shape for each in plan.args if is_tensor(each)])
    return [symbol.name for symbol in symbols_in(counts) if symbol not in of_batch]


def check_row_plan(plan: FuncOp, module: ModuleOp) -> None:
    """Refuses a row plan that the host cannot run, or that does not fit the step's arguments."""
    for op in plan.body.block.ops:
        reads_rows = any(isinstance(operand.owner, RowOp) for operand in op.operands)
        is_plain = isinstance(op, AtenOp) and not op.is_random and not reads_rows
        if not is_plain and not isinstance(op, RowOp | ReturnOp):
            raise error_at(op, f"{op.name} cannot stand here in @{ROW_PLAN}")
    if sum(op.name == "rows.balance" for op in plan.body.block.ops) != 1:
        raise error_at(plan, f"@{ROW_PLAN} needs exactly one rows.balance")
    arguments = entry_of(module).body.block.arg_types
    taken = arguments[: convention_of(module).end_of_batch(len(arguments))]
    given = (*plan.function_type.inputs, *plan.function_type.outputs)
    pairs = (pair for pair in zip(given, taken, strict=False) if any(map(is_tensor, pair)))
    if len(given) != len(taken) or not all(tensor_of(a).matches(tensor_of(b)) for a, b in pairs):
        raise error_at(plan, f"the step must take the arguments of @{ROW_PLAN}, then its results")
