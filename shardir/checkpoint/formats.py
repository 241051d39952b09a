"""How a model's weights are named in safetensors files. `shardir.integrations` has those of other libraries."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.files import Folder

Names = Sequence[Sequence[str]]
"""The names of each of a model's weights. A tied weight has several."""


class Converted(NamedTuple):
    tensors: dict[str, Stored]
    """Under the model's names, except those that the model has no place for."""
    optional: Collection[str] = ()
    """The model's weights that such files are not expected to have."""
    on_loaded: Callable[[], object] = lambda: None


class WeightFormat:
    """The plain format: one file, with the names of the model's state dict and each tied weight once."""

    def read(self, folder: Folder) -> dict[str, Stored]:
        return safetensors.read_folder(folder)

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        """The tensors of some files, as a model with these `names` holds them."""
        return Converted(dict(tensors))

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        """What to write into each file, given the model's state dict."""
        return {safetensors.FILE: {first: tensors[first] for first, *_ in names}}

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes what the library keeps beside the weights."""
