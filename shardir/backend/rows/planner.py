"""Runs `@rows.plan` for one batch."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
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
from shardir.dialects.row_plan import NO_ROW, ROW_OPS, RowOp
from shardir.dialects.sizes import Values, evaluate, symbols_in
from shardir.interop.autocast import without_autocast
from shardir.interop.private.kernels import without_autograd


def _kernel(name: str) -> Callable[..., Any]:
    modules = sets, prefixes, balancing, packing
    name = "any_" if name == "any" else name
    return next(found for module in modules if callable(found := vars(module).get(name)))


_KERNELS = {kind: _kernel(name) for name, kind in ROW_OPS.items()}


class Indices(NamedTuple):
    """A batch's plan: the step's further arguments, and the symbols in their sizes."""

    tensors: list[torch.Tensor]
    by_part: dict[str, list[int]]
    """For each symbol, the least value that each part could do with. The tensors have the most."""
    lacks_examples: bool
    """Whether an op on whole examples has none in some part, and so nothing real to fill it with."""


class _Step:
    """One `rows` op, with its last operands and results.

    A run on full batches has the same sets at every step. A result that equals the last one is
    replaced by that very array, so that the ops after it can tell that they need not run.
    """

    def __init__(self, op: RowOp) -> None:
        self.op = op
        self._kernel = _KERNELS[type(op)]
        self._shape = tensor_of(op.results[0]).shape
        self._args = op.args
        self._names = [each.name for each in symbols_in([self._shape, *self._args.values()])]
        self._key: list[Any] | None = None
        self._call: Callable[..., Any] = self._kernel
        self._operands: Sequence[Any] = ()
        self._results: Sequence[Any] = ()

    def run(self, operands: Sequence[Any], symbols: Values) -> Sequence[Any]:
        """Returns the op's results. For `rows.pack`, the parts' sizes follow."""
        try:
            if (key := list(map(symbols.get, self._names))) != self._key:
                self._bind(key, symbols)
            elif self._results and all(map(is_, operands, self._operands)):
                return self._results
            results = self._call(*operands)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise error_at(self.op, f"{self.op.name} failed: {error}") from error
        results = results if isinstance(results, tuple) else (results,)
        if len(self._results) != 1 or not np.array_equal(results[0], self._results[0]):
            self._results = results
        self._operands = operands
        return self._results

    def _bind(self, key: list[Any], symbols: Values) -> None:
        args = {name: evaluate(value, symbols) for name, value in self._args.items()}
        # The length of a source is not known before it is made.
        shape = self._shape[0] if self.op.name == "rows.pack" else evaluate(self._shape, symbols)
        self._call = partial(self._kernel, shape, **args)
        self._key = key
        self._results = ()


class RowPlanner:
    """The runnable form of a row plan."""

    def __init__(self, module: ModuleOp, plan: FuncOp) -> None:
        self.plan = plan
        ops = list(plan.body.block.ops)
        self.steps = [_Step(op) for op in ops if isinstance(op, RowOp)]
        self.end_of_balance = 1 + [step.op.name for step in self.steps].index("rows.balance")
        self.reads = [argument.index for argument in plan.args if argument.first_use is not None]
        """The positions of the batch's tensors whose values the plan needs."""
        operands = dict.fromkeys(value for step in self.steps for value in step.op.operands)
        self._tables = [value for value in operands if not isinstance(value.owner, RowOp)]
        env = Env(torch.device("cpu"))
        self._symbols = SymbolValues(env)
        block = self._aten_part([op for op in ops if isinstance(op, AtenOp)])
        emitter = Emitter(module, block, 0, env, self._symbols, None)
        emit_entry(emitter)
        self._make_tables = finish(emitter).forward

    def start(self, tensors: Sequence[torch.Tensor], symbols: Values) -> "Planning":
        """Plans as far as it takes to know the work. `tensors` are those of `reads`, on the CPU."""
        self._symbols.start_step(symbols)
        with without_autograd(), without_autocast():
            tables = self._make_tables(*tensors)
        # A table may be the user's tensor, which `numpy()` would forbid to be resized ever after.
        arrays = (np.from_dlpack(table.detach()) for table in tables)
        return Planning(self, dict(zip(self._tables, arrays, strict=True)), symbols)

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
        self._lacks_examples = False
        steps = planner.steps[: planner.end_of_balance]
        for step in steps:
            self._run(step)
        self.work = Work(*values[steps[-1].op.results[1]].tolist())

    def finish(self) -> Indices:
        for step in self._planner.steps[self._planner.end_of_balance :]:
            self._run(step)
        results = (self._values[value] for value in return_of(self._planner.plan).operands)
        tensors = [torch.from_numpy(np.array(array)) for array in results]
        return Indices(tensors, self._by_part, self._lacks_examples)

    def _run(self, step: _Step) -> None:
        op = step.op
        results = step.run([self._values[operand] for operand in op.operands], self._symbols)
        self._values.update(zip(op.results, results, strict=False))
        if op.name == "rows.pack":
            source, slots, sizes = results
            self._bind(tensor_of(op.results[0]).shape[1], sizes // op.arg("multiple_of"))
            self._lacks_examples |= slots.shape[1] == 1 and NO_ROW in source[:, 0]

    def _bind(self, count: int, by_part: sets.Table) -> None:
        """Gives a value to the symbol in a space's count of slots, unless the batch has done so."""
        for symbol in symbols_in(count):
            if symbol.name not in self._symbols:
                self._by_part[symbol.name] = by_part.tolist()
                self._symbols[symbol.name] = int(by_part.max())
