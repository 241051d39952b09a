"""What a session needs from the libraries that models come from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from shardir.checkpoint.formats import WeightFormat


class TwoSteps(Protocol):
    """A model's call as some Python, and then a `second` step that is more likely to have a trace."""

    @property
    def second(self) -> Callable[..., Any]: ...

    def applies(self, arguments: Mapping[Any, Any]) -> bool:
        """Returns whether the two steps give what one call with these arguments would."""
        ...

    def both(self, second: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a `forward` that makes the first step, and leaves the other to `second`."""
        ...


class Prologue(Protocol):
    """Python that begins a submodule's `forward`, cannot be traced, and needs none of its state."""

    @property
    def after(self) -> Callable[..., Any]:
        """What is left of `forward`. It takes the results of `run`, and then the same arguments."""
        ...

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the results of the prologue for these arguments of `forward`."""
        ...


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
    two_steps: Callable[[torch.nn.Module, Callable[..., Any]], TwoSteps | None]
    """Returns the steps of a module's `forward`, if its library can split that."""
    prologue_of: Callable[[torch.nn.Module, Callable[..., Any]], Prologue | None]
    """Returns the prologue of a submodule's `forward`, if its library knows one."""
