"""What the model's Python has seen of tensors that depend on symbols, but on no input."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardir.dialects.sizes import Values
from shardir.frontend.tracing.tape import Value, evaluate
from shardir.interop.assumptions import Position


class Reading(NamedTuple):
    """Tensors that Python has read during a trace, with the contents that it saw.

    It serves as a guard. After `if arange(length).max() < limit`, the trace holds only for lengths
    at which that comparison gives the same result.
    """

    values: Sequence[Value]
    seen: Sequence[torch.Tensor]
    position: Position

    def holds(self, symbols: Values) -> bool:
        """Returns whether the tensors have the same contents with these values of the symbols."""
        try:
            return all(map(torch.equal, evaluate(self.values, symbols), self.seen))
        except (RuntimeError, IndexError):  # a trace at these sizes will tell the user why
            return False
