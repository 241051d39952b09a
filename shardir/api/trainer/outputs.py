"""Making a model's outputs ordinary tensors, which every rank holds whole."""

from typing import Any

from shardir.interop import trees
from shardir.runtime.live.tensor import LiveTensor


def gathered(value: Any) -> Any:
    """Returns `value` with an ordinary tensor in place of each live one. Collective."""
    return trees.map_tensors(value, lambda _, x: x.full_tensor() if isinstance(x, LiveTensor) else x)
