"""Folds the repeats of a stack in one function: how values pass between them becomes markers.

`Wiring` only reads the function, and raises `Unlike` if the markers cannot express it. So nothing
changes until all functions are known to fold.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import dropwhile, groupby
from typing import NamedTuple

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.blocks.stacks import (
    CarryInOp,
    CarryOutOp,
    CollectOp,
    DealOp,
    LoopBeginOp,
    LoopEndOp,
    StackMarker,
)
from shardir.dialects.builder import erase
from shardir.dialects.dist.origin import Origin, phase_of, set_origin
from shardir.dialects.dist.types import is_tensor
from shardir.passes.blocks.ownership import run_kind

Column = tuple[SSAValue, ...]
"""The values that one operand has in each repeat."""


class Unlike(Exception):
    """The repeats differ in their order, in their random numbers or in how they are connected."""


class _Loop:
    """The runs of ops that follow each other, one for each repeat. `runs` is by repeat."""

    def __init__(self, runs: list[list[Operation]], is_reversed: bool) -> None:
        self.runs = runs
        self.is_reversed = is_reversed
        self.sites = range(0)
        self.carries: list[tuple[Column, SSAValue, SSAValue]] = []
        """Each carried column, with its first value and what the first repeat hands on."""
        self.deals: list[Column] = []


class _Source(NamedTuple):
    """Where a value of some repeat comes from."""

    repeat: int
    twin: OpResult
    """The same value in the first repeat."""
    loop: _Loop


class Wiring:
    """The loops of a stack in one function, and the values that enter, pass through and leave."""

    def __init__(
        self,
        block: Block,
        count: int,
        repeat_of: Mapping[Operation, int],
        keys: Mapping[Operation, Hashable],
        sites_of: Callable[[Operation], Sequence[int]],
    ) -> None:
        """`keys` are equal for ops that are alike. `sites_of` also looks into a call."""
        self.block = block
        self.count = count
        self.loops = self._find_loops(repeat_of)
        self.sources: dict[SSAValue, _Source] = {}
        self.relayed: dict[Column, list[tuple[Operation, int]]] = {}
        """The columns that need a marker, each with the first repeat's operands that read it."""
        for loop in self.loops:
            self._pair_ops(loop, keys)
            self._find_sites(loop, sites_of)
            for ops in zip(*loop.runs, strict=True):
                for index, column in enumerate(zip(*(op._operands for op in ops), strict=True)):
                    if self._needs_marker(column, loop):
                        self.relayed.setdefault(column, []).append((ops[0], index))

    def _find_loops(self, repeat_of: Mapping[Operation, int]) -> list[_Loop]:
        def place(op: Operation) -> tuple[int, Hashable] | None:
            return (repeat_of[op], run_kind(op)) if op in repeat_of else None

        runs = [(key and key[0], list(ops)) for key, ops in groupby(self.block.ops, place)]
        forwards = list(range(self.count))
        loops = []
        while runs := list(dropwhile(lambda run: run[0] is None, runs)):
            order, ops = map(list, zip(*runs[: self.count], strict=True))
            if order not in (forwards, forwards[::-1]):
                raise Unlike
            loops.append(_Loop(ops, False) if order == forwards else _Loop(ops[::-1], True))
            runs = runs[self.count :]
        return loops

    def _pair_ops(self, loop: _Loop, keys: Mapping[Operation, Hashable]) -> None:
        first = loop.runs[0]
        expected = [keys[op] for op in first]
        for repeat, run in enumerate(loop.runs):
            if [keys[op] for op in run] != expected:
                raise Unlike
            for op, twin_op in zip(run, first, strict=True):
                for value, twin in zip(op.results, twin_op.results, strict=True):
                    self.sources[value] = _Source(repeat, twin, loop)

    def _find_sites(self, loop: _Loop, sites_of: Callable[[Operation], Sequence[int]]) -> None:
        """Gives a loop the sites that it is the first to use. Each repeat must have the next ones."""
        draws = [ops for ops in zip(*loop.runs, strict=True) if SITE.is_on(ops[0])]
        known = [other.sites for other in self.loops]
        new = [ops for ops in draws if not any(SITE.get(ops[0]) in sites for sites in known)]
        if new:
            start, next_start = (min(SITE.get(ops[i], 0) for ops in new) for i in (0, 1))
            loop.sites = range(start, next_start)
        for ops in draws:
            first = SITE.get(ops[0], 0)
            sites = next((sites for sites in (*known, loop.sites) if first in sites), range(0))
            expected = [first + repeat * len(sites) for repeat in range(self.count)]
            is_inside = all(site in sites for site in sites_of(ops[0]))
            if not is_inside or list(map(SITE.get, ops)) != expected:
                raise Unlike

    def _needs_marker(self, column: Column, loop: _Loop) -> bool:
        """Returns whether an operand is neither the same for all repeats nor each one's own."""
        sources = [self.sources.get(value) for value in column]
        if _are_twins(sources, range(self.count)):
            return False
        if not sources[0] and all(value is column[0] for value in column):
            return False
        if not all(is_tensor(value) and value.type == column[0].type for value in column):
            raise Unlike
        if column not in self.relayed:
            self._add_marker(column, sources, loop)
        return True

    def _add_marker(self, column: Column, sources: list[_Source | None], loop: _Loop) -> None:
        step = -1 if loop.is_reversed else 1
        later = sources[::step][1:]
        earlier_repeats = range(self.count)[::step][:-1]
        is_inside = [source is not None and source.loop is loop for source in sources[::step]]
        if not any(is_inside):
            loop.deals.append(column)
        elif not is_inside[0] and later[0] and _are_twins(later, earlier_repeats):
            loop.carries.append((column, column[::step][0], later[0].twin))
        else:
            raise Unlike

    def fold(self, stack: str) -> None:
        """Puts the markers around the first repeat's ops, and erases the other repeats."""
        self._stack = SymbolRefAttr(stack)
        ends = {loop: self._add_markers(loop) for loop in self.loops}
        own = {op for loop in self.loops for op in loop.runs[0]}
        for loop in self.loops:
            for op in (op for run in loop.runs[1:] for op in run):
                erase(op)
        leaving = defaultdict[tuple[OpResult, _Loop], dict[int, SSAValue]](dict)
        for value, (repeat, twin, loop) in self.sources.items():
            if value.first_use and any(_is_outside(use.operation, own) for use in value.uses):
                leaving[twin, loop][repeat] = value
        for (twin, loop), values in leaving.items():
            collect = self._marker(
                CollectOp, loop, [twin], [twin.type] * len(values), repeats=[*values]
            )
            for old, new in zip(values.values(), collect.results, strict=True):
                old.replace_uses_with_if(new, lambda use: _is_outside(use.operation, own))
            self.block.insert_op_after(collect, ends[loop])

    def _add_markers(self, loop: _Loop) -> Operation:
        """Adds all of a loop's markers but those that collect. Returns the one that ends it."""
        options: dict[str, object] = {"reversed": True} if loop.is_reversed else {}
        if loop.sites:
            options["sites"] = [loop.sites.start, len(loop.sites)]
        before = [self._marker(LoopBeginOp, loop, [], [], **options)]
        after = []
        for slot, (column, first, handed_on) in enumerate(loop.carries):
            before.append(self._relay(CarryInOp, loop, column, [first], slot=slot))
            after.append(self._marker(CarryOutOp, loop, [handed_on], [], slot=slot))
        before += [self._relay(DealOp, loop, column, column) for column in loop.deals]
        after.append(self._marker(LoopEndOp, loop, [], []))
        self.block.insert_ops_before(before, loop.runs[0][0])
        self.block.insert_ops_after(after, loop.runs[0][-1])
        return after[-1]

    def _relay(
        self,
        kind: type[StackMarker],
        loop: _Loop,
        column: Column,
        operands: Sequence[SSAValue],
        **args: object,
    ) -> Operation:
        """Returns the marker that gives a column's values, and has their readers use it."""
        marker = self._marker(kind, loop, operands, [column[0].type], **args)
        for op, index in self.relayed[column]:
            op.operands[index] = marker.results[0]
        return marker

    def _marker(
        self,
        kind: type[StackMarker],
        loop: _Loop,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        **args: object,
    ) -> Operation:
        marker = kind.build(operands, types, stack=self._stack, **args)
        set_origin(marker, Origin(phase_of(loop.runs[0][0])))
        return marker


def _are_twins(sources: Sequence[_Source | None], repeats: Sequence[int]) -> bool:
    """Returns whether these are one value, as each of `repeats` has it."""
    twin = sources[0] and sources[0].twin
    pairs = zip(sources, repeats, strict=True)
    return all(source and source.twin is twin and source.repeat == i for source, i in pairs)


def _is_outside(user: Operation, own: set[Operation]) -> bool:
    """Returns whether an op wants one repeat's value, and not that of each repeat."""
    return user not in own and not isinstance(user, CarryOutOp | CollectOp)
