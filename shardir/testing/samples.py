"""Random inputs and weights for a program that comes without any."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.blocks.repetition import states_with_twins
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.symbols import symbols_of
from shardir.dialects.dist.types import is_float, is_tensor, tensor_of
from shardir.dialects.module import entry_of
from shardir.dialects.row_plan import row_arguments
from shardir.dialects.sizes import estimate
from shardir.interop import trees
from shardir.interop.dtypes import DTYPES
from shardir.runtime.weight_source import given_names

_TABLE_DIMS = {"aten.embedding": 0, "aten.nll_loss_forward": -1}
"""For ops whose second operand is indices, the dim of their first one that those select from."""


def sample_batch(module: ModuleOp) -> Any:
    """Returns arguments for a program, at its symbols' examples, from torch's generator.

    Integers lie within the tables that they select from. Other ones are 0 or 1, as in a mask.
    """
    convention = convention_of(module)
    arguments = entry_of(module).args
    from_plan = row_arguments(module)
    given = arguments[: len(arguments) - len(convention.hyperparameters)]
    leaves = [_argument(argument) for argument in given if argument.index not in from_plan]
    if convention.inputs is None:
        return tuple(leaves)
    examples = {symbol.name: symbol.example for symbol in symbols_of(module)}
    return trees.unflatten(trees.evaluated(convention.inputs, examples), leaves)


def sample_weights(module: ModuleOp) -> dict[str, torch.Tensor]:
    """Returns a value for each tensor that @startup must be given.

    Matrices keep their products of moderate size. The rest is near 1, as a variance must be.
    """
    states = states_with_twins(module)
    weights = {}
    for name in given_names(module):
        shape, dtype, _ = states[name].tensor
        if not _is_inexact(dtype):
            values = torch.zeros(shape)
        elif len(shape) > 1:
            values = torch.randn(shape) / math.sqrt(math.prod(shape[1:]) or 1)
        else:
            values = torch.rand(shape) + 0.5
        weights[name] = values.to(DTYPES[dtype])
    return weights


def _argument(value: SSAValue) -> torch.Tensor | float:
    if not is_tensor(value):
        return 0.5
    shape, dtype, _ = tensor_of(value)
    shape = tuple(map(estimate, shape))
    if _is_inexact(dtype):
        return torch.randn(shape).to(DTYPES[dtype])
    return torch.randint(max(min(_table_sizes(value), default=2), 1), shape).to(DTYPES[dtype])


def _table_sizes(indices: SSAValue) -> Iterator[int]:
    """Yields the sizes of the tables that `indices`, or integers made from them, select from."""
    seen = {indices}
    pending = [indices]
    while pending:
        for use in pending.pop().uses:
            op = use.operation
            if op.name in _TABLE_DIMS and use.index == 1:
                yield estimate(tensor_of(op.operands[0]).shape[_TABLE_DIMS[op.name]])
            elif not op.name.endswith(("cumsum", "add", "mul")):  # those leave the range
                new = [result for result in _integer_results(op) if result not in seen]
                seen.update(new)
                pending += new


def _integer_results(op: Operation) -> list[SSAValue]:
    tensors = filter(is_tensor, op.results)
    return [result for result in tensors if tensor_of(result).dtype in ("i32", "i64")]


def _is_inexact(dtype: str) -> bool:
    return is_float(dtype) or dtype.startswith("complex")
