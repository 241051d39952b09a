"""Writes the loops of a folded function out: as plain ops, or as the loops of shorter stacks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.attributes import to_attr
from shardir.dialects.blocks.renaming import Renaming
from shardir.dialects.blocks.repetition import Loop, Repetition
from shardir.dialects.blocks.stacks import (
    CarryInOp,
    CarryOutOp,
    CollectOp,
    DealOp,
    LoopBeginOp,
    LoopEndOp,
    StackMarker,
    StackOp,
)
from shardir.dialects.builder import copy_of, erase
from shardir.dialects.dist.origin import error_at, origin_of, set_origin
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.module import functions_of
from shardir.passes.unfolding.places import places_in

MAX_OPS = 1 << 20
"""The most ops that a function may have once its calls are inlined and its loops written out."""


class Part(NamedTuple):
    """Some repeats of a stack that follow each other, and what they become."""

    repeats: range
    stack: StackOp | None = None
    """Their new stack. A single repeat has none, and becomes plain ops."""


def single_repeats(stack: StackOp) -> list[Part]:
    """Returns the parts that make a stack flat."""
    return [Part(range(repeat, repeat + 1)) for repeat in range(stack.count)]


class Unroller:
    """Rewrites one function. Each repeated op gets a copy for each of its stack's `parts`.

    The other stacks stay as they are. Parts are given by their positions in their stack's list.
    """

    def __init__(self, function: FuncOp, parts: Mapping[str, Sequence[Part]]) -> None:
        self.function = function
        self.parts = parts
        self.repetition = Repetition(function.body.block)
        is_flat = not any(part.stack for own in parts.values() for part in own)
        self.places = places_in(function.body.block, self.repetition, overlaps=is_flat)
        self.stack_of: dict[object, str] = {
            op: stack for op, (stack, *_) in self.places.items() if stack and stack in parts
        }
        """The stack of each op that gets copies."""
        self.copies = defaultdict[SSAValue, dict[int, SSAValue]](dict)
        """For each repeated value, its copy in each part that has been emitted."""
        self.order: list[Operation] = []
        """The function's new ops, with those of its old ones that stay."""
        self._renamings: dict[tuple[str, int, int], Renaming] = {}
        self._carried = {
            op.carry_in: (op.value, _way(loop))
            for loop in self.repetition.loops
            for op in loop.ops
            if isinstance(op, CarryOutOp)
        }

    def run(self) -> None:
        block = self.function.body.block
        if sum(len(self.parts[stack]) for stack in self.stack_of.values()) > MAX_OPS:
            raise error_at(self.function, f"with its stacks written out, it has over {MAX_OPS} ops")
        old = list(block.ops)
        loops = {
            number: loop
            for number, loop in enumerate(self.repetition.loops)
            if loop.stack.symbol in self.parts
        }
        starts: dict[Operation, int] = {loop.begin: number for number, loop in loops.items()}
        for op, place in self.places.items():
            if op in starts:
                self.run_loop(loops[starts[op]], self._ops_in_turn(starts[op]))
            elif place.loop in loops:
                self._emit_without_turn(op, loops[place.loop])
            elif not (isinstance(op, LoopEndOp) and op.stack in self.parts):
                self._emit_for_all(op)
        kept = set(self.order)
        for op in old:
            if op in kept:
                op.detach()
            else:
                erase(op)
        block.add_ops(self.order)

    def turns(self, loop: Loop) -> range:
        """Returns the part that each turn of a loop is for."""
        return range(len(self.parts[loop.stack.symbol]))[:: _way(loop)]

    def run_loop(self, loop: Loop, ops: Sequence[Operation]) -> None:
        """Emits all turns of a loop, given the ops that run in them."""
        for turn, part in enumerate(self.turns(loop)):
            if self.parts[loop.stack.symbol][part].stack is None:
                self.run_turn(loop, ops, turn)
                continue
            firsts = {op: self._carried_into(op, part) for op in ops if isinstance(op, CarryInOp)}
            self._copy_marker(loop.begin, part, [])
            for op in ops:
                if isinstance(op, CarryInOp):
                    self._copy_marker(op, part, [firsts[op]])
                else:
                    self.run_turn(loop, [op], turn)
            self._copy_marker(loop.end, part, [])

    def run_turn(self, loop: Loop, ops: Sequence[Operation], turn: int) -> None:
        turns = self.turns(loop)
        for op in ops:
            repeats, _, lag, _ = self.places[op]
            if repeats != loop.stack.symbol:
                if turn == (len(turns) - 1 if lag else 0):
                    self._emit_for_all(op)
            elif 0 <= turn - lag < len(turns):
                self.emit(op, turns[turn - lag])

    def emit(self, op: Operation, part: int) -> None:
        """Appends the copy of a repeated op for one part."""
        repeats, new_stack = self.parts[self.stack_of[op]][part]
        if not isinstance(op, StackMarker):
            copy = self.renaming(op, part).copy(op, self._operands(op, part))
            if isinstance(copy, TilesOp) and part:
                self._copy_functions(copy, self.renaming(op, part))
            self._append(copy, op, part)
        elif new_stack and isinstance(op, DealOp):
            self._copy_marker(op, part, op._operands[repeats.start : repeats.stop])
        elif new_stack:
            self._copy_marker(op, part, list(self._operands(op, part)))

    def value(self, value: SSAValue, part: int) -> SSAValue:
        """Returns what stands for an old value in a part."""
        op = value.owner
        if op not in self.stack_of:
            return value
        if part in self.copies[value]:
            return self.copies[value][part]
        if isinstance(op, DealOp):
            return op._operands[self.parts[op.stack][part].repeats.start]
        if isinstance(op, CarryInOp):
            return self._carried_into(op, part)
        raise error_at(self.function, "a layer's value is used before its loop has made it")

    def renaming(self, op: Operation, part: int) -> Renaming:
        """Returns what turns a repeated op into its copy for a part."""
        stack = self.stack_of[op]
        sites = len(self.repetition.sites_around(op)) if SITE.name in op.attributes else 0
        key = stack, part, sites
        if key not in self._renamings:
            first = self.parts[stack][part].repeats.start
            self._renamings[key] = self.repetition.stacks[stack].renaming(first, sites)
        return self._renamings[key]

    def _ops_in_turn(self, loop: int) -> list[Operation]:
        """Returns the ops that a turn of the loop with this number runs, in their order."""
        ops = (op for op, place in self.places.items() if place.loop == loop)
        return sorted(ops, key=lambda op: self.places[op].time)

    def _emit_without_turn(self, op: Operation, loop: Loop) -> None:
        """Appends the copy of a lagging op that would run before the first turn or after the last."""
        place = self.places[op]
        if place.lag and place.repeats == loop.stack.symbol:
            self.emit(op, self.turns(loop)[0 if place.lag < 0 else -1])

    def _emit_for_all(self, op: Operation) -> None:
        """Appends an op that runs once, or all the copies of one that no loop of its stack runs."""
        if op in self.stack_of:
            for part in range(len(self.parts[self.stack_of[op]])):
                self.emit(op, part)
        elif isinstance(op, CollectOp) and op.stack in self.parts:
            for part, (repeats, _) in enumerate(self.parts[op.stack]):
                wanted = [x for x in zip(op.repeats, op.results, strict=True) if x[0] in repeats]
                found = self._collected(op.value, op, part, [repeat for repeat, _ in wanted])
                for (_, old), new in zip(wanted, found, strict=True):
                    old.replace_all_uses_with(new)
        else:
            self.order.append(op)

    def _operands(self, op: Operation, part: int) -> Iterator[SSAValue]:
        return (self.value(operand, part) for operand in op._operands)

    def _append(self, copy: Operation, op: Operation, part: int) -> None:
        self.order.append(copy)
        for old, new in zip(op.results, copy.results, strict=True):
            self.copies[old][part] = new

    def _carried_into(self, op: CarryInOp, part: int) -> SSAValue:
        """Returns what a part gets from the one that runs before it, or else from outside."""
        if op not in self._carried:
            raise error_at(op, "its loop has no dist.carry_out with this slot after it")
        handed_on, way = self._carried[op]
        parts = self.parts[op.stack]
        if not 0 <= part - way < len(parts):
            return op.first
        last = parts[part - way].repeats[::way][-1]
        return self._collected(handed_on, op, part - way, [last])[0]

    def _collected(
        self, value: SSAValue, marker: StackMarker, part: int, repeats: Sequence[int]
    ) -> Sequence[SSAValue]:
        """Returns an old value as some repeats of one part have it."""
        own, stack = self.parts[marker.stack][part]
        if stack is None or not repeats:
            return [self.value(value, part) for _ in repeats]
        collect = CollectOp.build(
            [self.value(value, part)],
            [value.type] * len(repeats),
            stack=SymbolRefAttr(stack.symbol),
            repeats=[repeat - own.start for repeat in repeats],
        )
        set_origin(collect, origin_of(marker))
        self.order.append(collect)
        return collect.results

    def _copy_marker(self, op: StackMarker, part: int, operands: Sequence[SSAValue]) -> None:
        repeats, stack = self.parts[op.stack][part]
        assert stack is not None
        copy = copy_of(op, operands)
        copy.attributes["stack"] = SymbolRefAttr(stack.symbol)
        if isinstance(op, LoopBeginOp) and (each := len(op.sites)):
            copy.attributes["sites"] = to_attr([op.sites.start + each * repeats.start, each])
        self._append(copy, op, part)

    def _copy_functions(self, tiles: TilesOp, rename: Renaming) -> None:
        """Gives the copy of a loop over tiles its own functions, as later passes expect."""
        module = self.function.parent_op()
        assert isinstance(module, ModuleOp)
        functions = functions_of(module)
        for key, attr in list(tiles.attributes.items()):
            if isinstance(attr, SymbolRefAttr):
                function = functions[attr.string_value()].clone()
                names = (f"{attr.string_value()}.{number}" for number in count(1))
                function.sym_name = StringAttr(next(x for x in names if x not in functions))
                for op in function.body.block.ops:
                    rename.apply(op)
                module.body.block.add_op(function)
                tiles.attributes[key] = SymbolRefAttr(function.sym_name)


def _way(loop: Loop) -> int:
    return -1 if loop.is_reversed else 1
