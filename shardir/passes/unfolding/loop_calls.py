"""Turns the loops of one rank's folded step into calls, so that the back end lowers each once.

All turns of a loop but its first and its last run the same ops. Those become a block function.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.blocks.stacks import StackMarker, StackOp, stacks_of
from shardir.dialects.dist.origin import Origin, phase_of, set_origin
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import entry_of
from shardir.passes.outlining import private_function
from shardir.passes.unfolding.schedule import Kernel, Step
from shardir.passes.unfolding.unrolling import Unroller

_Input = tuple[SSAValue, int]
"""A repeated value, and by how many turns the repeat that it is wanted for lags."""


def loops_to_calls(module: ModuleOp, plain_turns: int = 1) -> None:
    """Rewrites the step, with this many turns written out at each end of a loop.

    The stacks stay declared, since @startup still has its loops.
    """
    for stack in stacks_of(module).values():
        _Caller(entry_of(module), stack, plain_turns).run()


class _Caller(Unroller):
    """Writes each loop out, with a call for each of its middle turns."""

    def __init__(self, step: FuncOp, stack: StackOp, plain_turns: int) -> None:
        parts = [range(repeat, repeat + 1) for repeat in range(stack.count)]
        super().__init__(step, Repetition(step.body.block), stack, parts, [None] * len(parts))
        self.middle = range(plain_turns, stack.count - plain_turns)

    def run_kernel(self, kernel: Kernel) -> None:
        count = self.stack.count
        draws = [op for op in kernel.lag if SITE.is_on(op)]
        strides = {len(self.repetition.sites_around(op)) for op in draws}
        computes = any(not isinstance(op, LoadOp | StackMarker) for op in kernel.lag)
        if len(self.middle) < 2 or len(strides) > 1:
            return super().run_kernel(kernel)
        body = _Body(self, kernel, kernel.turn(1, count)) if computes else None
        for turn in range(count):
            if turn not in self.middle:
                for step in kernel.turn(turn, count):
                    self.emit(step)
            elif body:
                body.call(turn, sum(strides))

    def emit(self, step: Step) -> None:
        if step.repeat is None or not isinstance(step.op, LoadOp):
            super().emit(step)

    def value(self, value: SSAValue, part: int) -> SSAValue:
        """Loads a state only when an op or a call needs it, as a function may load it itself."""
        load = value.owner
        is_load = isinstance(load, LoadOp) and self.repetition.stack_of.get(load) is self.stack
        if is_load and (value not in self.copies or self.copies[value][part] is value):
            super().emit(Step(load, part))  # pyright: ignore[reportArgumentType]
        return super().value(value, part)


class _Body:
    """The function for the middle turns of a loop, which is written for turn 1."""

    def __init__(self, caller: _Caller, kernel: Kernel, steps: Sequence[Step]) -> None:
        self.caller = caller
        self.kernel = kernel
        self.block = Block()
        self.inputs: list[_Input] = []
        self._values: dict[_Input, SSAValue] = {}
        ops = [step.op for step in steps if not isinstance(step.op, LoadOp | StackMarker)]
        self._stored = {(op.symbol, kernel.lag[op]) for op in ops if isinstance(op, StoreOp)}
        self._lags = sorted({kernel.lag[op] for op in ops})
        for op in ops:
            self._copy(op, kernel.lag[op])
        lags = {op: kernel.lag[op] for op in ops}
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
        operands = [caller.value(value, self._repeat(turn, lag)) for value, lag in self.inputs]
        call = CallOp(self.name, operands, [value.type for value, _ in self.outputs])
        BLOCK.set(call, self._blocks(turn))
        if sites:
            SITE.set(call, sites * (self._repeat(turn, 0) - self._repeat(1, 0)))
        own = caller.stack.repeats[self._repeat(turn, 0)]
        set_origin(call, Origin(phase_of(self.kernel.loop.begin), own[0]))
        caller.order.append(call)
        for (value, lag), result in zip(self.outputs, call.results, strict=True):
            caller.bind(value, self._repeat(turn, lag), result)

    def _repeat(self, turn: int, lag: int) -> int:
        """Returns the repeat for which an op with this lag runs in a turn."""
        return (
            self.caller.stack.count - 1 - turn + lag if self.kernel.loop.is_reversed else turn - lag
        )

    def _blocks(self, turn: int) -> tuple[str, ...]:
        repeats = self.caller.stack.repeats
        return tuple(block for lag in self._lags for block in repeats[self._repeat(turn, lag)])

    def _copy(self, op: Operation, lag: int) -> None:
        operands = [self._operand(value, lag) for value in op.operands]
        copy = self.caller.renaming(op, self._repeat(1, lag)).copy(op, operands)
        self.block.add_op(copy)
        self._values |= {(old, lag): new for old, new in zip(op.results, copy.results, strict=True)}

    def _operand(self, value: SSAValue, lag: int) -> SSAValue:
        """Returns what stands for a value. A state that it updates in place, it loads itself."""
        key = value, lag if value.owner in self.caller.repetition.stack_of else 0
        if key not in self._values:
            if isinstance(value.owner, LoadOp) and (value.owner.symbol, lag) in self._stored:
                self._copy(value.owner, lag)
            else:
                self._values[key] = self.block.insert_arg(value.type, len(self.inputs))
                self.inputs.append(key)
        return self._values[key]

    def _add_function(self) -> str:
        step = self.caller.function
        loop = self.kernel.loop
        name = (
            f"{step.sym_name.data}.{loop.stack.symbol}.{self.caller.repetition.loops.index(loop)}"
        )
        function = private_function(name, self.block)
        BLOCK.set(function, self._blocks(1))
        assert step.parent is not None
        step.parent.insert_op_before(function, step)
        return name
