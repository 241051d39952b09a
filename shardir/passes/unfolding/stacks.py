"""Takes a module's stacks apart, with their states: into plain layers, or into shorter stacks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.blocks.stacks import StackMarker, StackOp, declare_stack, stacks_of
from shardir.dialects.builder import erase
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.module import functions_of, states_of
from shardir.passes.unfolding.unrolling import Part, Unroller, single_repeats

Copies = Mapping[SSAValue, Mapping[int, SSAValue]]
"""For each value that was repeated, what it has become in each part of its stack."""


def unfold_stacks(module: ModuleOp, stacks: Iterable[StackOp] | None = None) -> None:
    """Writes out some stacks, and by default all, which makes the program flat."""
    stacks = stacks_of(module).values() if stacks is None else stacks
    _replace(module, {stack: single_repeats(stack) for stack in stacks})


def split_stack(module: ModuleOp, stack: StackOp, sizes: Sequence[int]) -> Copies:
    """Replaces a stack by parts of these sizes. A part of one repeat becomes plain ops."""
    parts = [
        Part(
            range(low, high),
            declare_stack(module, stack.repeats[low:high]) if high > low + 1 else None,
        )
        for low, high in pairwise(accumulate(sizes, initial=0))
    ]
    return _replace(module, {stack: parts})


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


def _replace(module: ModuleOp, parts: Mapping[StackOp, Sequence[Part]]) -> Copies:
    by_name = {stack.symbol: own for stack, own in parts.items()}
    copies: dict[SSAValue, Mapping[int, SSAValue]] = {}
    for function in functions_of(module).values() if parts else ():
        if any(isinstance(op, StackMarker) for op in function.body.block.ops):
            unroller = Unroller(function, by_name)
            unroller.run()
            copies |= unroller.copies
    for stack, own in parts.items():
        declare_twins(module, stack, [part.repeats.start for part in own])
        erase(stack)
    return copies


def _adjacent(states: Sequence[StateOp]) -> list[list[StateOp]]:
    """Groups the declarations that follow each other: a layer's parameters, and its moments."""
    groups: list[list[StateOp]] = []
    for state in states:
        if not groups or groups[-1][-1].next_op is not state:
            groups.append([])
        groups[-1].append(state)
    return groups
