"""What running a program needs to know of a batch whose rows lie on several ranks."""

from collections.abc import Sequence
from typing import Protocol

import torch

from shardir.dialects.dist.layout import Layout
from shardir.runtime.executable import Cutter


class SpreadBatch(Protocol):
    """A global batch that no rank has. `local/batch.py` has the one kind, and explains each method.

    The program's leaves are stand-ins for its tensors, which have only their shapes.
    """

    def cutter(
        self, leaves: Sequence[torch.Tensor], layouts: Sequence[Layout | None]
    ) -> Cutter: ...

    def values_of(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]: ...

    def stands_for(self, leaf: torch.Tensor) -> bool: ...

    def frozen(self) -> "SpreadBatch": ...
