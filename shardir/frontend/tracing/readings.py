"""What the model's Python has seen of tensors that depend on symbols, but on no input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardir.dialects.sizes import Values
from shardir.frontend.tracing.tape import Value, evaluate
from shardir.interop.assumptions import Position


class Reading(NamedTuple):
    """A guard that is a small program, such as `arange(length).max() < limit`, with the result that it must give."""

    values: Sequence[Value]
    seen: Sequence[torch.Tensor]
    position: Position

    def holds(self, symbols: Values) -> bool:
        try:
            return all(map(torch.equal, evaluate(self.values, symbols), self.seen))
        except (RuntimeError, IndexError):  # a trace at these sizes will tell the user why
            return False
