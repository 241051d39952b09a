"""Turns the loops of one rank's folded step into calls, so that the back end lowers each once.

All turns of a loop but its first and its last run the same ops. Those become a block function.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.repetition import Loop
from shardir.dialects.blocks.stacks import StackMarker, StackOp, stacks_of
from shardir.dialects.dist.origin import Origin, phase_of, set_origin
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import entry_of
from shardir.passes.outlining import private_function
from shardir.passes.unfolding.unrolling import Unroller, single_repeats

_Lagging = tuple[SSAValue, int]
"""A value, and by how many turns the repeat that it is wanted for lags behind the current one."""


def loops_to_calls(module: ModuleOp, plain_turns: int = 1) -> None:
    """Rewrites the step, with this many turns written out at each end of a loop.

    The stacks stay declared, since @startup still has its loops.
    """
    if stacks := stacks_of(module):
        _Caller(entry_of(module), list(stacks.values()), plain_turns).run()


class _Caller(Unroller):
    """Writes each loop out, with a call for each of its middle turns."""

    def __init__(self, step: FuncOp, stacks: Sequence[StackOp], plain_turns: int) -> None:
        super().__init__(step, {stack.symbol: single_repeats(stack) for stack in stacks})
        self.plain_turns = plain_turns

    def run_loop(self, loop: Loop, ops: Sequence[Operation]) -> None:
        middle = range(self.plain_turns, loop.stack.count - self.plain_turns)
        own = [op for op in ops if self.stack_of.get(op) == loop.stack.symbol]
        computing = [op for op in own if not isinstance(op, LoadOp | StackMarker)]
        strides = {len(self.repetition.sites_around(op)) for op in own if SITE.is_on(op)}
        if len(middle) < 2 or len(strides) > 1:
            return super().run_loop(loop, ops)
        body = _Body(self, loop, computing) if computing else None
        for turn in range(loop.stack.count):
            if turn not in middle:
                self.run_turn(loop, ops, turn)
            elif body:
                body.call(turn, sum(strides))

    def emit(self, op: Operation, part: int) -> None:
        if not isinstance(op, LoadOp):
            super().emit(op, part)

    def value(self, value: SSAValue, part: int) -> SSAValue:
        """Loads a state only when an op or a call needs it, as a function may load it itself."""
        op = value.owner
        if isinstance(op, LoadOp) and op in self.stack_of and part not in self.copies[value]:
            super().emit(op, part)
        return super().value(value, part)


class _Body:
    """The function for the middle turns of a loop. It has the names of turn 1."""

    def __init__(self, caller: _Caller, loop: Loop, ops: Sequence[Operation]) -> None:
        self.caller = caller
        self.loop = loop
        self.turns = caller.turns(loop)
        self.block = Block()
        self.inputs: list[_Lagging] = []
        self._values: dict[_Lagging, SSAValue] = {}
        lags = {op: caller.places[op].lag for op in ops}
        self._lags = sorted(set(lags.values()))
        self._stored = {(op.symbol, lag) for op, lag in lags.items() if isinstance(op, StoreOp)}
        for op, lag in lags.items():
            self._copy(op, lag)
        self.outputs = [
            (value, lag)
            for op, lag in lags.items()
            for value in op.results
            if any(lags.get(use.operation) != lag for use in value.uses)
        ]
        """The values that an op of another turn, or a marker, reads."""
        self.block.add_op(ReturnOp(*map(self._values.__getitem__, self.outputs)))
        self.name = self._add_function()

    def call(self, turn: int, sites: int) -> None:
        """Appends the call for a turn to the step. Each repeat has this many `sites`."""
        caller = self.caller
        operands = [caller.value(value, self.turns[turn - lag]) for value, lag in self.inputs]
        call = CallOp(self.name, operands, [value.type for value, _ in self.outputs])
        BLOCK.set(call, self._blocks(turn))
        if sites:
            SITE.set(call, sites * (self.turns[turn] - self.turns[1]))
        own_blocks = self.loop.stack.repeats[self.turns[turn]]
        set_origin(call, Origin(phase_of(self.loop.begin), own_blocks[0]))
        caller.order.append(call)
        for (value, lag), result in zip(self.outputs, call.results, strict=True):
            caller.copies[value][self.turns[turn - lag]] = result

    def _blocks(self, turn: int) -> tuple[str, ...]:
        repeats = self.loop.stack.repeats
        return tuple(block for lag in self._lags for block in repeats[self.turns[turn - lag]])

    def _copy(self, op: Operation, lag: int) -> None:
        operands = [self._operand(value, lag) for value in op.operands]
        copy = self.caller.renaming(op, self.turns[1 - lag]).copy(op, operands)
        self.block.add_op(copy)
        self._values |= {(old, lag): new for old, new in zip(op.results, copy.results, strict=True)}

    def _operand(self, value: SSAValue, lag: int) -> SSAValue:
        """Returns what stands for a value. A state that it updates in place, it loads itself."""
        key = value, lag if value.owner in self.caller.stack_of else 0
        if key not in self._values:
            if isinstance(value.owner, LoadOp) and (value.owner.symbol, lag) in self._stored:
                self._copy(value.owner, lag)
            else:
                self._values[key] = self.block.insert_arg(value.type, len(self.inputs))
                self.inputs.append(key)
        return self._values[key]

    def _add_function(self) -> str:
        step = self.caller.function
        name = f"{step.sym_name.data}.loop{self.caller.repetition.loops.index(self.loop)}"
        function = private_function(name, self.block)
        BLOCK.set(function, self._blocks(1))
        assert step.parent is not None
        step.parent.insert_op_before(function, step)
        return name
