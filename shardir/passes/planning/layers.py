"""Repeated layers, which the planner solves once."""

import re
from bisect import bisect_right
from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import body_ops, states_of

SMALL_OPS = 500
"""In a program of up to this many ops, each layer may get a plan of its own."""

_NUMBERED = re.compile(r"(?P<stack>.*?)(?<![^.])(?P<number>\d+)(?P<rest>(?:\..*)?)", re.DOTALL)


class Layers:
    """Gives the same name to what repeats: `layers.0.up` and `layers.7.up` both become `layers.*0.up`."""

    def __init__(self, module: ModuleOp) -> None:
        self._is_large = sum(1 for _ in body_ops(module)) > SMALL_OPS
        matrices = defaultdict[str, list[int]](list)  # for each stack of layers, the layer number of each matrix
        for name, state in states_of(module).items():
            match = _NUMBERED.fullmatch(name)
            if match and state.role == "parameter" and len(state.tensor.shape) > 1:
                matrices[match["stack"]].append(int(match["number"]))
        # Layers with one matrix each, as in an nn.Sequential, want to be split by column and by row in turn.
        self._alternating = {stack: sorted(own) for stack, own in matrices.items() if len(set(own)) == len(own)}

    def folded(self, name: str) -> str:
        """A module's or a parameter's name without its layer number. In an alternating stack the parity is kept."""
        match = _NUMBERED.fullmatch(name)
        if not self._is_large or not match:
            return name
        parity = bisect_right(self._alternating.get(match["stack"], ()), int(match["number"])) % 2
        return f"{match['stack']}*{parity}{match['rest']}"
