"""The pass that keeps one copy of each kind of layer, as functions."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.calls import block_functions
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.builder import erase
from shardir.dialects.compile_stage import CompileStage, compile_stage
from shardir.dialects.dist.origin import Origin, origin_of, phase_of, set_origin
from shardir.dialects.module import STARTUP, functions_of, steps_of
from shardir.passes.blocks.likeness import Likeness, first_site_in
from shardir.passes.blocks.ownership import FEWEST_ALIKE, ModelBlock, Ownership, run_kind
from shardir.passes.dataflow import consumers
from shardir.passes.outlining import Outliner
from shardir.passes.sharding.inference import is_open
from shardir.passes.sharding.views import is_view

FEWEST_OPS = 4
"""A shorter run of ops reads better as it is than as a call."""


@dataclass(frozen=True)
class OutlineBlocks(ModulePass):
    """Moves the ops of repeated blocks into functions, one for each kind of block and each phase.

    Needs `inline`, and acts only before `propagate`. A block is a numbered module, such as
    `model.layers.7`. Runs of ops share a function if three or more differ only in their blocks'
    names and in their random numbers. So alternating kinds of layer get a function each, as do the
    backward passes of frozen layers. A forward function takes the weights as arguments, and returns
    what the backward function needs. `inline` gives the flat program back.
    """

    name = "outline-blocks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        has_run = block_functions(op) or stacks_of(op)
        if has_run or compile_stage(op) > CompileStage.EXPORTED:
            return
        if len(steps := steps_of(op)) != 1 or not is_open(steps[0]):
            return
        if owners := Ownership(op):
            likeness = Likeness()
            for function in functions_of(op).values():
                _outline_repeats(op, function, owners, likeness)


class _Run:
    """Ops of one block and one phase that follow each other."""

    def __init__(self, ops: list[Operation], block: ModelBlock, likeness: Likeness) -> None:
        self.ops = ops
        self.block = block
        self.first_site = first_site_in(ops)
        self.results = [result for op in ops for result in op.results]
        numbers: dict[SSAValue, int] = {value: index for index, value in enumerate(self.results)}
        wiring = [numbers.setdefault(x, len(numbers)) for op in ops for x in op._operands]
        inputs = list(numbers)[len(self.results) :]
        self._inputs = [(op, op._operands.index(x)) for x, op in _first_readers(ops, inputs)]
        keys = [likeness.of_op(op, block.name, self.first_site or 0) for op in ops]
        self.key: Hashable = (*keys, *wiring, *(likeness.number(x.type) for x in inputs))

    @property
    def inputs(self) -> list[SSAValue]:
        """The values that it reads from outside now: calls may have replaced those that it had."""
        return [op._operands[index] for op, index in self._inputs]

    def escaping(self) -> Iterator[int]:
        """Yields the positions in `results` of the values that other ops read."""
        own = set(self.ops)
        for index, value in enumerate(self.results):
            if any(use.operation not in own for use in value.uses):
                yield index


def _first_readers(
    ops: Sequence[Operation], values: Sequence[SSAValue]
) -> list[tuple[SSAValue, Operation]]:
    readers = {value: op for op in reversed(ops) for value in op._operands}
    return [(value, readers[value]) for value in values]


def _outline_repeats(
    module: ModuleOp, function: FuncOp, owners: Ownership, likeness: Likeness
) -> None:
    _free_shared_views(function, owners)
    classes = defaultdict[Hashable, list[_Run]](list)
    for run in _runs(function, owners, likeness):
        classes[run.key].append(run)
    for runs in classes.values():
        if len(runs) >= FEWEST_ALIKE:
            _share_function(module, function, runs)


def _free_shared_views(function: FuncOp, owners: Ownership) -> None:
    """Moves out of a block the views that it makes for all, which would set it apart from them.

    A trace has one view where every layer takes the same, as of the rotary tables.
    """
    ops = list(function.body.block.ops)
    block_of: dict[object, ModelBlock | None] = dict(zip(ops, owners.of_ops(ops), strict=True))
    start = ops[0]  # of the current run
    for op in ops:
        block = block_of[op]
        if block != block_of[start]:
            start = op
        is_outer_view = block and is_view(op) and not block_of.get(op.operands[0].owner)
        if block and is_outer_view and len(set(map(block_of.get, consumers(op)))) >= FEWEST_ALIKE:
            block_of[op] = None
            set_origin(op, origin_of(op)._replace(module=block.stem.rpartition(".")[0]))
            if op is not start:
                op.detach()
                function.body.block.insert_op_before(op, start)


def _runs(function: FuncOp, owners: Ownership, likeness: Likeness) -> Iterator[_Run]:
    """Yields the runs that could be functions. The loads of the weights stay with the caller."""
    ops = list(function.body.block.ops)[:-1]
    owned = zip(ops, owners.of_ops(ops), strict=True)
    for (block, (_, are_loads)), pairs in groupby(owned, lambda pair: (pair[1], run_kind(pair[0]))):
        run = [op for op, _ in pairs]
        if block and not are_loads and len(run) >= FEWEST_OPS:
            yield _Run(run, block, likeness)


def _share_function(module: ModuleOp, caller: FuncOp, runs: Sequence[_Run]) -> None:
    """Makes a function of the first run, and replaces each run by a call of it."""
    first = runs[0]
    returned = sorted({index for run in runs for index in run.escaping()})
    outliner = Outliner()
    for op in first.ops:
        outliner.copy(op)
    name = _free_name(module, caller, first)
    function = outliner.finish(name, [first.results[index] for index in returned])
    _mark(function, first)
    module.body.block.insert_op_before(function, caller)
    for run in runs:
        results = [run.results[index] for index in returned]
        call = CallOp(name, run.inputs, [result.type for result in results])
        _mark(call, run)
        set_origin(call, Origin(phase_of(run.ops[0]), run.block.name))
        caller.body.block.insert_op_before(call, run.ops[0])
        for op in run.ops:
            erase(op)
        for old, new in zip(results, call.results, strict=True):
            old.replace_all_uses_with(new)


def _mark(op: Operation, run: _Run) -> None:
    BLOCK.set(op, (run.block.name,))
    if run.first_site is not None:
        SITE.set(op, run.first_site)


def _free_name(module: ModuleOp, caller: FuncOp, run: _Run) -> str:
    """Returns a name such as `model.layers.forward`, with a number if that is taken."""
    job = STARTUP if caller.sym_name.data == STARTUP else phase_of(run.ops[0])
    name = f"{run.block.stem.rstrip('.') or 'block'}.{job}"
    taken = functions_of(module)
    return next(free for n in count() if (free := f"{name}{n or ''}") not in taken)
