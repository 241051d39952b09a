"""How a model's weights are named and arranged in safetensors files.

`shardir.integrations` has the formats of other libraries.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.files import Folder
from shardir.comm.world import World

Names = Sequence[Sequence[str]]
"""The names of each of a model's weights. A tied weight has several."""


class Converted(NamedTuple):
    """The tensors of some files, as a model holds them."""

    tensors: dict[str, Stored]
    """Under the model's names, except those that the model has no place for."""
    optional: Collection[str] = ()
    """The model's weights that such files are not expected to have."""
    on_loaded: Callable[[], object] = lambda: None
    """Is called once the weights are in place."""


class WeightFormat:
    """The plain format, and the base of all others.

    It has one file, with the names of the model's state dict, and each tied weight once.
    """

    def read(self, folder: Folder) -> dict[str, Stored]:
        """Returns the tensors of a folder, under the names that its files give them."""
        return safetensors.read_folder(folder)

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        """Returns the tensors of some files, as a model with these `names` holds them."""
        return Converted(dict(tensors))

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        """Returns what to write into each file, given the model's state dict."""
        return {safetensors.FILE: {first: tensors[first] for first, *_ in names}}

    def write_by_library(
        self, folder: Path, world: World, dtype: torch.dtype | None, max_shard_size: int | str
    ) -> bool:
        """Has the model's library write it, if nothing else can. Returns whether it did. Collective."""
        return False

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes what the library keeps beside the weights."""
