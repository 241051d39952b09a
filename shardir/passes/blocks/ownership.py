"""Finds a model's blocks, and the block that each op belongs to.

Names only propose blocks. Whether two are alike is decided by their ops, in `likeness.py`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import states_of

FEWEST_ALIKE = 3
"""How many blocks must be alike for a shared function to be worth reading."""

_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?=\.|$)")


class ModelBlock(NamedTuple):
    """A numbered module: `model.layers.7` has the `stem` "model.layers." and the `number` 7."""

    stem: str
    number: int
    name: str


class Ownership:
    """Gives each name and each op its block, if it has one.

    Of nested numbered modules, the block is the outermost that has siblings with the same states.
    So it is a layer and not one of its experts, but one of a stage's layers if the stages differ.
    """

    def __init__(self, module: ModuleOp) -> None:
        states = states_of(module).values()
        self._stems = _stems_of_like_modules(state for state in states if state.of is None)
        self._by_module: dict[str, ModelBlock | None] = {}
        self.states = defaultdict[ModelBlock, list[StateOp]](list)
        """The states of each block."""
        for state in states if self._stems else ():
            if block := self.of_name(state.symbol):
                self.states[block].append(state)

    def __bool__(self) -> bool:
        return bool(self._stems)

    def of_name(self, name: str) -> ModelBlock | None:
        """Returns the block of a module or a state."""
        return next((block for block in _numbered(name) if block.stem in self._stems), None)

    def of_ops(self, ops: Sequence[Operation]) -> list[ModelBlock | None]:
        """Returns the block of each of a function's ops.

        What a parent does between two of its layers, such as an activation, goes with the earlier
        layer, in the backward pass too.
        """
        blocks = list(map(self._of_op, ops))
        previous = None
        for index, block in enumerate(blocks):
            if block is None:
                continue
            if previous is not None and previous + 1 < index:
                before = blocks[previous]
                assert before is not None
                are_neighbours = (
                    before.stem == block.stem and abs(before.number - block.number) <= 1
                )
                if are_neighbours and _is_one_stretch(ops[previous : index + 1]):
                    blocks[previous + 1 : index] = [min(before, block)] * (index - previous - 1)
            previous = index
        return blocks

    def _of_op(self, op: Operation) -> ModelBlock | None:
        module = origin_of(op).module
        if module not in self._by_module:
            self._by_module[module] = self.of_name(module)
        return self._by_module[module]


def _is_one_stretch(ops: Sequence[Operation]) -> bool:
    """Returns whether some ops are of one phase, and the program does not pause among them."""
    return len(set(map(phase_of, ops))) == 1 and not any(isinstance(op, YieldOp) for op in ops)


def run_kind(op: Operation) -> tuple[Phase, bool]:
    """Returns an op's phase, and whether it loads a weight. A run of ops ends where this changes."""
    phase = phase_of(op)
    return phase, phase == Phase.FORWARD and isinstance(op, LoadOp)


def _numbered(name: str) -> Iterator[ModelBlock]:
    """Yields the numbered modules on the way to a name, the outermost first."""
    for match in _NUMBER.finditer(name):
        yield ModelBlock(name[: match.start()], int(match[0]), name[: match.end()])


def _stems_of_like_modules(states: Iterable[StateOp]) -> set[str]:
    """Returns the stems under which several modules have states of the same names and shapes."""
    contents = defaultdict[ModelBlock, list[object]](list)
    for state in states:
        name = state.symbol
        for block in _numbered(name):
            if block.name != name:  # as in a ParameterList, whose entries run no ops
                contents[block].append((name[len(block.name) :], state.tensor.shape))
    kinds = Counter((block.stem, *content) for block, content in contents.items())
    return {kind[0] for kind, count in kinds.items() if count >= FEWEST_ALIKE}  # pyright: ignore
