"""Recognising repeated layers by their names, so that the planner solves for them once."""

import re
from bisect import bisect_right
from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import body_ops, states_of

SMALL_OPS = 500
"""In a program of up to this many ops, each layer may get a plan of its own."""

_NUMBERED = re.compile(r"(?P<stack>.*?)(?<![^.])(?P<number>\d+)(?P<rest>(?:\..*)?)", re.DOTALL)
"""Takes `model.layers.7.up` apart at its first number: `model.layers.`, `7` and `.up`."""


class RepeatedLayers:
    """Gives the same name to what repeats: `layers.0.up` and `layers.7.up` are `layers.*0.up`."""

    def __init__(self, module: ModuleOp) -> None:
        self._is_large = sum(1 for _ in body_ops(module)) > SMALL_OPS
        # Layers with one matrix each, as in an nn.Sequential, want to be split by column and by
        # row in turn.
        self._alternating = {
            stack: sorted(numbers)
            for stack, numbers in _layer_numbers_of_matrices(module).items()
            if len(set(numbers)) == len(numbers)
        }

    def folded(self, name: str) -> str:
        """Returns a module's or a parameter's name without its layer number.

        In an alternating stack, odd and even layers get different names.
        """
        match = _NUMBERED.fullmatch(name)
        if not self._is_large or not match:
            return name
        matrices = self._alternating.get(match["stack"], ())
        matrices_so_far = bisect_right(matrices, int(match["number"]))
        return f"{match['stack']}*{matrices_so_far % 2}{match['rest']}"


def _layer_numbers_of_matrices(module: ModuleOp) -> dict[str, list[int]]:
    """Returns, for each stack of layers, the number of the layer that each matrix is in."""
    numbers = defaultdict[str, list[int]](list)
    for name, state in states_of(module).items():
        match = _NUMBERED.fullmatch(name)
        if match and state.role == "parameter" and len(state.tensor.shape) > 1:
            numbers[match["stack"]].append(int(match["number"]))
    return numbers
