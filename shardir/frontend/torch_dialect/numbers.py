"""Works out the ops of the `torch` dialect that give numbers or lists of numbers.

Most numbers are constants or sizes, and are computed while a file is read. A symbolic one is a
`torch.SymInt` here, so that Python's operators apply. A number that `item()` took from a tensor's
data is known only when the step runs, so it stays a tensor: a `DataNumber`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import Tensor, is_float, tensor_of
from shardir.dialects.sizes import maximum, minimum
from shardir.frontend.importer.core import CoreBuilder, shape_of
from shardir.frontend.importer.rewrites import Args
from shardir.frontend.tracing.tape import flat, substitute
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.op_schemas import OpOverload, overloads_of, schema_of
from shardir.interop.private.sym_nodes import from_torch, to_torch
from shardir.support.errors import ShardirError

NUMBER_TYPES = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}


@dataclass(frozen=True)
class DataNumber:
    """A number that is known only when the step runs, as a tensor with no dims."""

    value: SSAValue


def _sizes(tensor: SSAValue) -> list[Any]:
    return [to_torch(size) for size in shape_of(tensor)]


def _extreme(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Returns `min` or `max` as the dialect has them: of two numbers, or of one list."""

    def apply(first: Any, *others: Any) -> Any:
        numbers = (first, *others) if others else first
        return to_torch(reduce(function, map(from_torch, numbers)))

    return apply


def _equal(a: Any, b: Any) -> Any:
    """Compares numbers or lists. The result stays symbolic, where `==` on lists would decide it."""
    if isinstance(a, list):
        return len(a) == len(b) and reduce(operator.and_, map(operator.eq, a, b), True)
    return a == b


def _int(number: Any) -> Any:
    return int(bool(number)) if isinstance(number, bool | torch.SymBool) else torch.sym_int(number)


_OPERATORS = ("add", "sub", "mul", "neg", "pow", "abs", "lt", "le", "gt", "ge")
"""The ops that have one name in the dialect, in Python's `operator` and in ATen."""

_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS, "floordiv")},
    **dict.fromkeys(("size", "sym_size"), lambda tensor, dim=slice(None): _sizes(tensor)[dim]),
    **dict.fromkeys(("numel", "sym_numel"), lambda tensor: to_torch(math.prod(shape_of(tensor)))),
    **dict.fromkeys(("remainder", "fmod"), operator.mod),  # the exporter writes `%` as fmod
    **dict.fromkeys(("Int", "IntImplicit"), _int),
    **dict.fromkeys(("Float", "FloatImplicit"), torch.sym_float),
    **dict.fromkeys(("item", "_local_scalar_dense", "ScalarImplicit"), lambda number: number),
    "Bool": lambda number: number if isinstance(number, bool | torch.SymBool) else number != 0,
    "div": operator.truediv,
    "eq": _equal,
    "ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "min": _extreme(minimum),
    "max": _extreme(maximum),
    "ceil": math.ceil,
    "floor": math.floor,
    "sqrt": lambda number: torch.sym_float(number) ** 0.5,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": torch.sym_not,
    "all": lambda items: reduce(operator.and_, items, True),
    "any": lambda items: reduce(operator.or_, items, False),
    "__getitem__": operator.getitem,
    "len": lambda items: _sizes(items)[0] if isinstance(items, SSAValue) else len(items),
    "dim": lambda tensor: len(shape_of(tensor)),
    "is_floating_point": lambda tensor: DTYPES[tensor_of(tensor).dtype].is_floating_point,
}
"""How to compute each op on constants and sizes, by its name without the overload."""

_CONVERSIONS = frozenset(
    [
        "Int",
        "IntImplicit",
        "Float",
        "FloatImplicit",
        "Bool",
        "item",
        "_local_scalar_dense",
        "ScalarImplicit",
    ]
)

_ON_DATA = {
    **{name: name for name in (*_OPERATORS, "div", "sqrt", "ceil", "floor", "eq", "ne")},
    "floordiv": "floor_divide",
    "remainder": "remainder",
    "fmod": "remainder",
    "min": "minimum",
    "max": "maximum",
    "__and__": "logical_and",
    "__or__": "logical_or",
    "__not__": "logical_not",
}
"""For each op, the ATen op that computes it on a `DataNumber`."""


def compute(b: CoreBuilder, name: str, operands: Sequence[Any], dtype: str | None) -> Any:
    """Returns the result of the op `name`, which gives no tensor.

    `dtype` is that of the number which the file says it gives.
    """
    kind = name.split(".")[2]
    if kind in _CONVERSIONS and isinstance(operands[0], SSAValue):
        operands = [_number_in(b, operands[0])]
    if any(isinstance(operand, DataNumber) for operand in operands):
        return DataNumber(_on_data(b, name, [as_tensor(b, operand) for operand in operands], dtype))
    if kind not in _ON_CONSTANTS:
        raise ShardirError(f"{name} is not supported")
    return _ON_CONSTANTS[kind](*operands)


def as_tensor(b: CoreBuilder, number: Any) -> SSAValue:
    """Returns a number as a tensor with no dims."""
    if isinstance(number, DataNumber):
        return number.value
    if isinstance(number, bool | torch.SymBool):
        dtype = "i1"
    elif isinstance(number, int | torch.SymInt):
        dtype = "i64"
    else:
        dtype = "f64"
    return b.full(Tensor((), dtype), from_torch(number))


def with_data_numbers(op: OpOverload, args: Args) -> tuple[OpOverload, Args]:
    """Returns the call on the overload that takes a tensor wherever `args` has a `DataNumber`."""
    from_data = {name for name, value in args.items() if _has_data_number(value)}
    tensors = from_data | {name for name, value in args.items() if isinstance(value, SSAValue)}
    for sibling in overloads_of(op):
        schema = schema_of(sibling)
        kinds = {argument.name: argument.type for argument in schema.arguments}
        given = (name for name in kinds if args.get(name) is not None)
        its_tensors = {name for name in given if kinds[name] == "Tensor"}
        if list(kinds) == list(args) and its_tensors == tensors and not schema.mutates:
            return sibling, substitute(args, DataNumber, lambda number: number.value)
    raise ShardirError(
        f"{op} cannot take {min(from_data)!r} from a tensor's data; it must be a constant or a size"
    )


def _has_data_number(argument: Any) -> bool:
    return any(isinstance(item, DataNumber) for item in flat(argument))


def _on_data(b: CoreBuilder, name: str, operands: list[SSAValue], dtype: str | None) -> SSAValue:
    """Emits an op on numbers as an op on tensors of 64 bits, as wide as Python's floats."""
    kind = name.split(".")[2]
    takes_float = any(is_float(tensor_of(operand).dtype) for operand in operands)
    gives_float = takes_float or kind in ("div", "sqrt")
    wide = "f64" if gives_float else "i64"
    if kind in _CONVERSIONS:
        return b.cast(operands[0], dtype or wide)
    if kind not in _ON_DATA:
        raise ShardirError(f"{name} is not supported on a number that comes from a tensor's data")
    operands = [b.cast(operand, wide) for operand in operands]
    result = b.aten(_ON_DATA[kind], *operands, dtype="i1" if dtype == "i1" else wide)
    return b.cast(result, dtype or wide)


def _number_in(b: CoreBuilder, tensor: SSAValue) -> Any:
    """Returns the number in a tensor of one element: its value if known, or a `DataNumber`."""
    known = _folded(tensor)
    return DataNumber(b.view(tensor, ())) if known is None else known


_FOLDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
}


def _folded(tensor: SSAValue) -> Any:
    """Returns the integer in a tensor if it follows from sizes and constants, and else None.

    `torch.jit.trace` computes with sizes in that form.
    """
    op = tensor.owner
    is_integer = tensor_of(tensor).dtype in ("i32", "i64")
    if not isinstance(op, AtenOp) or not is_integer or "self" in op.attributes:
        return None
    numbers = [_folded(operand) for operand in op.operands]
    numbers += [to_torch(op.arg(name)) for name in ("other", "fill_value") if name in op.attributes]
    if not numbers or not all(isinstance(number, int | torch.SymInt) for number in numbers):
        return None
    kind = op.name.removeprefix("aten.")
    if kind in ("full", "view", "to"):
        return numbers[0]
    if kind == "div" and op.arg("rounding_mode") == "floor":
        kind = "floor_divide"
    return _FOLDED[kind](*numbers) if kind in _FOLDED and op.arg("alpha", 1) == 1 else None
