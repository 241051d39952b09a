"""Runs `@shardir.rows` for one batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, SSAValue

from shardir.backend.env import Env
from shardir.backend.lowering.emitter import Emitter
from shardir.backend.lowering.functions import emit_entry, finish
from shardir.backend.lowering.symbol_values import SymbolValues
from shardir.backend.rows import balancing, packing, prefixes, sets
from shardir.backend.rows.balancing import Work
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import return_of
from shardir.dialects.row_plan import ROW_OPS, RowOp
from shardir.dialects.sizes import Values, evaluate, symbols_in
from shardir.interop.autocast import without_autocast


def _kernel(name: str) -> Callable[..., Any]:
    modules = sets, prefixes, balancing, packing
    name = "any_" if name == "any" else name
    return next(found for module in modules if callable(found := vars(module).get(name)))


_KERNELS = {kind: _kernel(name) for name, kind in ROW_OPS.items()}


class Indices(NamedTuple):
    """A batch's plan: the step's further arguments, and the values of the symbols in their sizes."""

    tensors: list[torch.Tensor]
    by_part: dict[str, list[int]]
    """For each symbol, the least value that each part could do with. The tensors have the most."""


class RowPlanner:
    """The runnable form of a row plan."""

    def __init__(self, module: ModuleOp, plan: FuncOp) -> None:
        self.plan = plan
        ops = list(plan.body.block.ops)
        self.ops = [op for op in ops if isinstance(op, RowOp)]
        self.end_of_balance = 1 + [op.name for op in self.ops].index("rows.balance")
        self.reads = [argument.index for argument in plan.args if argument.first_use is not None]
        """The positions of the batch's tensors whose values the plan needs."""
        operands = (value for op in self.ops for value in op.operands)
        self._tables = [each for each in dict.fromkeys(operands) if each.owner not in self.ops]
        env = Env(torch.device("cpu"))
        self._symbols = SymbolValues(env)
        block = self._aten_part([op for op in ops if isinstance(op, AtenOp)])
        emitter = Emitter(module, block, 0, env, self._symbols, None)
        emit_entry(emitter)
        self._make_tables = finish(emitter).forward
        self._args = {op: op.args for op in self.ops}

    def start(self, tensors: Sequence[torch.Tensor], symbols: Values) -> "Planning":
        """Plans as far as it takes to know the work. `tensors` are those of `reads`, on the CPU."""
        self._symbols.start_step(symbols)
        with torch.no_grad(), without_autocast():
            tables = self._make_tables(*tensors)
        arrays = (table.numpy(force=True) for table in tables)
        return Planning(self, dict(zip(self._tables, arrays, strict=True)), symbols)

    def args_of(self, op: RowOp, symbols: Values) -> dict[str, Any]:
        return {name: evaluate(value, symbols) for name, value in self._args[op].items()}

    def _aten_part(self, ops: Sequence[AtenOp]) -> Block:
        """Returns a block that makes the `rows` ops' operands from the tensors that are read."""
        read = [self.plan.args[index] for index in self.reads]
        block = Block(arg_types=[argument.type for argument in read])
        copies: dict[SSAValue, SSAValue] = dict(zip(read, block.args, strict=True))
        block.add_ops([op.clone(copies) for op in ops])
        block.add_op(ReturnOp(*map(copies.__getitem__, self._tables)))
        return block


class Planning:
    """One run of a plan. It stops after `rows.balance`, since a full batch needs no indices."""

    def __init__(self, planner: RowPlanner, values: dict[SSAValue, Any], symbols: Values) -> None:
        self._planner = planner
        self._values = values
        self._symbols = dict(symbols)
        self._by_part: dict[str, list[int]] = {}
        ops = planner.ops[: planner.end_of_balance]
        for op in ops:
            self._run(op)
        self.work = Work(*values[ops[-1].results[1]].tolist())

    def finish(self) -> Indices:
        for op in self._planner.ops[self._planner.end_of_balance :]:
            self._run(op)
        results = (self._values[value] for value in return_of(self._planner.plan).operands)
        return Indices([torch.from_numpy(np.array(array)) for array in results], self._by_part)

    def _run(self, op: RowOp) -> None:
        operands = [self._values[operand] for operand in op.operands]
        shape = tensor_of(op.results[0]).shape
        try:
            args = self._planner.args_of(op, self._symbols)
            if op.name == "rows.pack":
                *results, sizes = packing.pack(shape[0], *operands, **args)
                self._bind(shape[1], sizes // args["multiple_of"])
            else:
                results = _KERNELS[type(op)](evaluate(shape, self._symbols), *operands, **args)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise error_at(op, f"{op.name} failed: {error}") from error
        results = [results] if len(op.results) == 1 else results
        self._values.update(zip(op.results, results, strict=True))

    def _bind(self, count: int, by_part: sets.Table) -> None:
        """Gives a value to the symbol in a space's count of slots, unless the batch has done so."""
        for symbol in symbols_in(count):
            if symbol.name not in self._symbols:
                self._by_part[symbol.name] = by_part.tolist()
                self._symbols[symbol.name] = int(by_part.max())
