"""Making a move in only some layers of a stack."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.module import steps_of
from shardir.passes.budget.frontier import Move
from shardir.passes.unfolding.stacks import Copies, split_stack


class LayerValues:
    """Finds the values of the quick model in a module, whose stack it splits where a drop ends.

    A choice may stop partway through the moves that drop one value in each layer of a stack. Those
    layers then differ from the rest, and become a stack of their own.
    """

    def __init__(self, module: ModuleOp, values: Mapping[SSAValue, SSAValue], last: Move) -> None:
        self._values = values
        self._copies: Copies = {}
        self._ends: list[int] = []
        if last.dropped and (count := last.repeat + 1) < last.dropped[0].repeats:
            block = steps_of(module)[0].body.block
            stack = Repetition(block).stack_of[values[last.dropped[0].value].owner]
            # As at a stack's ends, a plain layer stands between the two.
            sizes = list(filter(None, [count - 1, 1, stack.count - count]))
            self._copies = split_stack(module, stack, sizes)
            self._ends = list(accumulate(sizes))

    def copies_of(self, value: SSAValue) -> Sequence[SSAValue]:
        """Returns all that a value of the model has become."""
        own = self._values[value]
        return list(self._copies[own].values()) if self._copies.get(own) else [own]

    def copy_of(self, value: SSAValue, repeat: int) -> SSAValue:
        """Returns what it has become in one layer."""
        own = self._values[value]
        return self._copies.get(own, {}).get(bisect_right(self._ends, repeat), own)
