"""Tells which ops and states of a folded program stand for one in each repeat of a stack.

Passes know nothing of this: they add, move and merge ops as in any program. So it is worked out
from the data flow whenever it is needed, and never stored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.calls import block_functions, state_ops
from shardir.dialects.blocks.renaming import is_within, state_of
from shardir.dialects.blocks.stacks import (
    CarryInOp,
    CarryOutOp,
    CollectOp,
    DealOp,
    LoopBeginOp,
    LoopEndOp,
    Relay,
    StackMarker,
    StackOp,
    stacks_of,
)
from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.module import functions_of, states_of

_WAY_OUT = "pass it through dist.collect, or run inline first"


@dataclass(eq=False)
class Loop:
    """A `dist.loop_begin`, its `dist.loop_end`, and the ops between them."""

    stack: StackOp
    begin: LoopBeginOp
    end: LoopEndOp
    ops: list[Operation]

    @property
    def is_reversed(self) -> bool:
        return bool(self.begin.arg("reversed"))

    @property
    def carries(self) -> bool:
        """Whether each repeat needs the one before it."""
        return any(isinstance(op, CarryOutOp) for op in self.ops)


class Repetition:
    """The loops of one function, and the ops that are repeated. Raises if they make no sense.

    An op is repeated if it reads a repeated value, names a repeat's state or draws its random
    numbers, wherever the op stands. So is a fill in a loop that only repeated ops read. Every other
    op runs once, even in a loop.
    """

    def __init__(self, block: Block) -> None:
        module = block.get_toplevel_object()
        named = {op.stack for op in block.ops if isinstance(op, StackMarker)}
        declared = stacks_of(module) if named and isinstance(module, ModuleOp) else {}
        self.stacks = {name: stack for name, stack in declared.items() if name in named}
        self.loops: list[Loop] = []
        self.stack_of: dict[Operation | Block, StackOp] = {}
        """The stack of each repeated op."""
        self.loop_of: dict[Operation | Block, Loop] = {}
        """The loop that each op stands in, if any."""
        if named:
            self._find_loops(block)
            self._follow_values(block)
            self._add_fills()

    def count(self, op: Operation | Block) -> int:
        """Returns how many ops of the flat program this one stands for."""
        return self.stack_of[op].count if op in self.stack_of else 1

    def sites_around(self, op: Operation) -> range:
        """Returns the sites that one repeat has in the loop that first uses the op's site."""
        site = SITE.get(op)
        return next((loop.begin.sites for loop in self.loops if site in loop.begin.sites), range(0))

    def _stack(self, marker: StackMarker) -> StackOp:
        if marker.stack not in self.stacks:
            raise error_at(marker, f"unknown stack @{marker.stack}; declare it with dist.stack")
        return self.stacks[marker.stack]

    def _find_loops(self, block: Block) -> None:
        begin = None
        inside: list[Operation] = []
        for op in block.ops:
            if begin is None and isinstance(op, LoopBeginOp):
                begin, inside = op, []
            elif begin and isinstance(op, LoopEndOp) and op.stack == begin.stack:
                self.loops.append(Loop(self._stack(op), begin, op, inside))
                self.loop_of |= dict.fromkeys(inside, self.loops[-1])
                begin = None
            elif isinstance(op, LoopBeginOp | LoopEndOp) or (begin and _leaves(op)):
                raise error_at(
                    op, "a dist.loop_begin needs its dist.loop_end, and loops do not nest"
                )
            elif begin:
                inside.append(op)

    def _follow_values(self, block: Block) -> None:
        stack_of = self.stack_of
        for op in block.ops:
            read = {stack_of[x.owner] for x in op._operands if x.owner in stack_of}
            if isinstance(op, Relay | CarryOutOp):
                self._check_marker(op, read)
                if not isinstance(op, CollectOp):
                    stack_of[op] = self._stack(op)
                continue
            own = self._own_stack(op)
            stacks = read | {own} if own else read
            if len(stacks) > 1:
                raise error_at(op, f"{op.name} mixes the values of two stacks; {_WAY_OUT}")
            if stacks:
                if _leaves(op) or isinstance(op, SeedOp) or (not own and state_of(op)):
                    raise error_at(op, f"{op.name} reads a value of each layer; {_WAY_OUT}")
                (stack_of[op],) = stacks

    def _own_stack(self, op: Operation) -> StackOp | None:
        """Returns the stack whose state or whose random numbers an op has."""
        if "state" in op.attributes and (state := state_of(op)):
            return stack_of_state(self.stacks, state)
        if SITE.is_on(op):
            site = SITE.get(op)
            return next((loop.stack for loop in self.loops if site in loop.begin.sites), None)
        is_draw = op in self.loop_of and isinstance(op, AtenOp) and op.is_random
        return self.loop_of[op].stack if is_draw else None

    def _check_marker(self, op: StackMarker, read: set[StackOp]) -> None:
        stack = self._stack(op)
        loop = self.loop_of.get(op)
        if isinstance(op, CarryInOp | CarryOutOp) and not (loop and loop.stack is stack):
            raise error_at(op, f"{op.name} must stand in a loop of @{op.stack}")
        if read - {stack} or (read and isinstance(op, CarryInOp | DealOp)):
            raise error_at(op, f"{op.name} cannot take a value of each layer; {_WAY_OUT}")
        if isinstance(op, DealOp) and len(op.operands) != stack.count:
            raise error_at(op, f"expected an operand for each of the {stack.count} repeats")
        if isinstance(op, CollectOp):
            if not all(0 <= repeat < stack.count for repeat in op.repeats):
                raise error_at(op, f"@{op.stack} has the repeats 0 to {stack.count - 1}")
            if loop and self.loop_of.get(op.value.owner) is loop:
                raise error_at(op, "dist.collect must stand after the loop that makes its operand")

    def _add_fills(self) -> None:
        """Adds the fills that could run once, but whose results would then stay alive."""
        for loop in self.loops:
            for op in loop.ops:
                if op.name == "aten.full":
                    users = (use.operation for use in op.results[0].uses)
                    if all(self._runs_in(user, loop.stack) for user in users):
                        self.stack_of[op] = loop.stack

    def _runs_in(self, op: Operation, stack: StackOp) -> bool:
        """Returns whether an op reads its operands once in each repeat of `stack`."""
        return self.stack_of.get(op) is stack and not isinstance(op, CarryInOp | DealOp)


def _leaves(op: Operation) -> bool:
    return isinstance(op, ReturnOp | YieldOp)


def stack_of_state(stacks: Mapping[str, StackOp], name: str) -> StackOp | None:
    """Returns the stack in each of whose repeats a state has a twin, if there is one."""
    return next((stack for stack in stacks.values() if stack.owns(name)), None)


def twins_of(stacks: Mapping[str, StackOp], name: str) -> list[str]:
    """Returns the names of all the states that one stands for, its own first."""
    stack = stack_of_state(stacks, name)
    if stack is None:
        return [name]
    place, block = next(item for item in enumerate(stack.repeats[0]) if is_within(name, item[1]))
    return [repeat[place] + name[len(block) :] for repeat in stack.repeats]


def states_with_twins(module: ModuleOp) -> dict[str, StateOp]:
    """Returns each state's declaration by name. An undeclared twin has the one that stands for it."""
    stacks = stacks_of(module)
    states = states_of(module)
    twins = {twin: state for name, state in states.items() for twin in twins_of(stacks, name)}
    return twins | states


def state_counts(module: ModuleOp) -> dict[str, int]:
    """Returns how many states each declaration stands for: itself, and its undeclared twins."""
    stacks = stacks_of(module)
    states = states_of(module)
    return {name: 1 + sum(twin not in states for twin in twins_of(stacks, name)) for name in states}


def state_accesses(module: ModuleOp) -> Iterator[tuple[Operation, str]]:
    """Yields each op that names a state, once for each state that it stands for, with that name."""
    stacks = stacks_of(module)
    callees = block_functions(module)
    for name, function in functions_of(module).items():
        for op, state in () if name in callees else state_ops(function.body.block, callees):
            yield from ((op, twin) for twin in twins_of(stacks, state))


def states_named_by(module: ModuleOp, kind: type[Operation]) -> list[str]:
    """Returns the states that the ops of one kind read or write, in every block."""
    return list(dict.fromkeys(name for op, name in state_accesses(module) if isinstance(op, kind)))
