"""Writes the loops of a folded program out: as plain ops, or as the loops of shorter stacks."""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.attributes import to_attr
from shardir.dialects.blocks.renaming import Renaming
from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.blocks.stacks import (
    CarryInOp,
    CarryOutOp,
    CollectOp,
    DealOp,
    StackMarker,
    StackOp,
    declare_stack,
    stacks_of,
)
from shardir.dialects.builder import copy_of, erase
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.origin import error_at, origin_of, set_origin
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.module import functions_of, states_of
from shardir.passes.unfolding.schedule import Kernel, Step, schedule

MAX_OPS = 1 << 20
"""The most ops that a function may have once its calls are inlined and its loops written out."""


def unfold_stacks(module: ModuleOp) -> None:
    """Makes a folded program flat."""
    for stack in stacks_of(module).values():
        split_stack(module, stack, [1] * stack.count)


def declare_twins(module: ModuleOp, stack: StackOp, repeats: Sequence[int]) -> None:
    """Declares the states of some repeats after those of the first, unless they are declared."""
    states = states_of(module)
    own = [state for name, state in states.items() if stack.owns(name)]
    for group in _adjacent(own):
        twins = [
            rename.declaration(state)
            for rename in map(stack.renaming, repeats)
            for state in group
            if rename.name(state.symbol) not in states
        ]
        module.body.block.insert_ops_after(twins, group[-1])


def _adjacent(states: Sequence[StateOp]) -> list[list[StateOp]]:
    """Groups the declarations that follow each other: a layer's parameters, and its moments."""
    groups: list[list[StateOp]] = []
    for state in states:
        if not groups or groups[-1][-1].next_op is not state:
            groups.append([])
        groups[-1].append(state)
    return groups


def split_stack(
    module: ModuleOp, stack: StackOp, sizes: Sequence[int]
) -> dict[SSAValue, list[SSAValue]]:
    """Replaces a stack by parts of these sizes. A part of one repeat becomes plain ops.

    Returns what each repeated value has become, in each part.
    """
    parts = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
    repetitions = {
        function: Repetition(function.body.block) for function in functions_of(module).values()
    }
    stacks = [
        declare_stack(module, stack.repeats[part.start : part.stop]) if len(part) > 1 else None
        for part in parts
    ]
    values: dict[SSAValue, list[SSAValue]] = {}
    for function, repetition in repetitions.items():
        if any(loop.stack is stack for loop in repetition.loops):
            unroller = Unroller(function, repetition, stack, parts, stacks)
            unroller.run()
            values |= unroller.copies
    declare_twins(module, stack, [part.start for part in parts])
    erase(stack)
    return values


class Unroller:
    """Rewrites one function. Each op of a repeat gets a copy for each of the stack's `parts`."""

    def __init__(
        self,
        function: FuncOp,
        repetition: Repetition,
        stack: StackOp,
        parts: Sequence[range],
        stacks: Sequence[StackOp | None],
    ) -> None:
        """`stacks` has the new declaration of each part, or None for a part of one repeat."""
        self.function = function
        self.repetition = repetition
        self.stack = stack
        self.parts = parts
        self.stacks = stacks
        self.copies: dict[SSAValue, list[SSAValue]] = {}
        """For each repeated value, its copy in each part that has been emitted."""
        self.order: list[Operation] = []
        """The function's new ops, with those of its old ones that stay."""
        self._renamings: dict[tuple[int, int], Renaming] = {}
        self._carried: dict[Operation, tuple[SSAValue, int]] = {}
        """For each `dist.carry_in`, the value that is handed to it, and the way that its loop runs."""
        for loop in repetition.loops:
            for op in loop.ops if loop.stack is stack else ():
                if isinstance(op, CarryOutOp):
                    self._carried[op.carry_in] = op.value, -1 if loop.is_reversed else 1

    def run(self) -> None:
        block = self.function.body.block
        old = list(block.ops)
        if len(self.repetition.stack_of) * len(self.parts) > MAX_OPS:
            raise error_at(self.stack, f"written out, this stack has over {MAX_OPS} ops")
        overlaps = not any(self.stacks)
        for item in schedule(
            block, self.repetition, self.stack, len(self.parts), overlaps=overlaps
        ):
            if isinstance(item, Kernel):
                self.run_kernel(item)
            else:
                self.emit(item)
        kept = set(self.order)
        for op in old:
            if op in kept:
                op.detach()
            else:
                erase(op)
        block.add_ops(self.order)

    def run_kernel(self, kernel: Kernel) -> None:
        loop = kernel.loop
        parts = range(len(self.parts))[:: -1 if loop.is_reversed else 1]
        for turn, part in enumerate(parts):
            steps = kernel.turn(turn, len(parts))
            if self.stacks[part] is None:
                for step in steps:
                    self.emit(step)
                continue
            firsts = {op: self._first_value(op, part) for op in loop.ops if op in self._carried}
            self._copy_marker(loop.begin, part, [], sites=self._sites(loop.begin.sites, part))
            for step in steps:
                if step.op in firsts:
                    self._copy_marker(step.op, part, [firsts[step.op]])
                else:
                    self.emit(step)
            self._copy_marker(loop.end, part, [])

    def emit(self, step: Step) -> None:
        """Appends an op for one part, or an op that runs once."""
        op, part = step
        if part is None:
            if isinstance(op, CollectOp) and op.stack == self.stack.symbol:
                self._collect(op)
            else:
                self.order.append(op)
        elif not isinstance(op, StackMarker):
            operands = [self.value(operand, part) for operand in op._operands]
            copy = self.renaming(op, part).copy(op, operands)
            if isinstance(copy, TilesOp) and part:
                self._copy_functions(copy, op, part)
            self._append(copy, op, part)
        elif self.stacks[part] and isinstance(op, DealOp):
            repeats = self.parts[part]
            self._copy_marker(op, part, op._operands[repeats.start : repeats.stop])
        elif self.stacks[part]:
            self._copy_marker(op, part, [self.value(x, part) for x in op._operands])

    def value(self, value: SSAValue, part: int) -> SSAValue:
        """Returns what stands for an old value in a part."""
        op = value.owner
        if self.repetition.stack_of.get(op) is not self.stack:
            return value
        if self.stacks[part] is None:
            if isinstance(op, DealOp):
                return op._operands[self.parts[part].start]
            if isinstance(op, CarryInOp):
                return self._first_value(op, part)
        return self.copies[value][part]

    def renaming(self, op: Operation, part: int) -> Renaming:
        """Returns what turns an op into its copy for a part."""
        sites = len(self.repetition.sites_around(op)) if SITE.name in op.attributes else 0
        if (part, sites) not in self._renamings:
            self._renamings[part, sites] = self.stack.renaming(self.parts[part].start, sites)
        return self._renamings[part, sites]

    def bind(self, old: SSAValue, part: int, new: SSAValue) -> None:
        """Makes `new` the copy of a repeated value in a part."""
        if old not in self.copies:
            self.copies[old] = [old] * len(self.parts)
        self.copies[old][part] = new

    def _append(self, copy: Operation, op: Operation, part: int) -> None:
        self.order.append(copy)
        for old, new in zip(op.results, copy.results, strict=True):
            self.bind(old, part, new)

    def _first_value(self, carry_in: Operation, part: int) -> SSAValue:
        """Returns what is carried into a part: by the part that runs before it, or from outside."""
        if carry_in not in self._carried:
            raise error_at(carry_in, "its loop has no dist.carry_out with this slot after it")
        handed_on, way = self._carried[carry_in]
        if not 0 <= part - way < len(self.parts):
            return carry_in._operands[0]
        last = self.parts[part - way][::way][-1]
        return self._of_repeats(handed_on, part - way, [last], carry_in)[0]

    def _collect(self, op: CollectOp) -> None:
        for part, repeats in enumerate(self.parts):
            wanted = [
                pair for pair in zip(op.repeats, op.results, strict=True) if pair[0] in repeats
            ]
            found = self._of_repeats(op.value, part, [repeat for repeat, _ in wanted], op)
            for (_, old), new in zip(wanted, found, strict=True):
                old.replace_all_uses_with(new)

    def _of_repeats(
        self, value: SSAValue, part: int, repeats: Sequence[int], like: Operation
    ) -> Sequence[SSAValue]:
        """Returns an old value as some repeats of one part have it, and collects it if need be."""
        if not repeats:
            return []
        copy = self.value(value, part)
        if (stack := self.stacks[part]) is None:
            return [copy] * len(repeats)
        within = [repeat - self.parts[part].start for repeat in repeats]
        types = [copy.type] * len(within)
        collect = CollectOp.build([copy], types, stack=SymbolRefAttr(stack.symbol), repeats=within)
        set_origin(collect, origin_of(like))
        self.order.append(collect)
        return collect.results

    def _copy_marker(
        self, op: Operation, part: int, operands: Sequence[SSAValue], sites: range = range(0)
    ) -> None:
        stack = self.stacks[part]
        assert stack is not None
        copy = copy_of(op, operands)
        copy.attributes["stack"] = SymbolRefAttr(stack.symbol)
        if sites:
            copy.attributes["sites"] = to_attr([sites.start, len(sites)])
        self._append(copy, op, part)

    def _sites(self, sites: range, part: int) -> range:
        start = sites.start + len(sites) * self.parts[part].start
        return range(start, start + len(sites))

    def _copy_functions(self, copy: TilesOp, op: Operation, part: int) -> None:
        """Gives the copy of a loop over tiles its own functions, as later passes expect."""
        module = self.function.parent_op()
        assert isinstance(module, ModuleOp)
        functions = functions_of(module)
        rename = self.renaming(op, part)
        for key, attr in op.attributes.items():
            if isinstance(attr, SymbolRefAttr):
                function = functions[attr.string_value()].clone()
                names = (f"{attr.string_value()}.{number}" for number in count(part))
                function.sym_name = StringAttr(
                    next(name for name in names if name not in functions)
                )
                for inner in function.body.block.ops:
                    rename.apply(inner)
                module.body.block.add_op(function)
                copy.attributes[key] = SymbolRefAttr(function.sym_name)
