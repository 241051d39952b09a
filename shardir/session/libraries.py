"""What a session needs from the libraries that models come from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardir.checkpoint.formats import WeightFormat


class Libraries(NamedTuple):
    """The functions through which a session uses `shardir.integrations`, a layer above it."""

    weight_format: Callable[[torch.nn.Module], WeightFormat]
    """Returns how the model's library keeps its weights on disk."""
    pad_token_of: Callable[[torch.nn.Module], int | None]
    """Returns the token that the model expects as padding, if it names one."""
    make_saving_collective: Callable[[torch.nn.Module, Callable[[], Any]], None]
    """Has the model's own `save_pretrained` work on sharded weights."""
    note_global_loss: Callable[[int], None]
    """Is told the rows of the global batch when a rank that passed only its own gets the loss."""
