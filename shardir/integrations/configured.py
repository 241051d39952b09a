"""The files of any module that carries a Hugging Face configuration."""

import copy
from pathlib import Path
from typing import Any

import torch

from shardir.checkpoint.formats import WeightFormat


class ConfiguredFormat(WeightFormat):
    """The plain format, plus `config.json` and `generation_config.json` if the model has them.

    It serves models that are not transformers' own, such as a user's wrapper around one.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        config: Any = getattr(self._model, "config", None)
        if not hasattr(config, "save_pretrained"):
            return
        config = copy.deepcopy(config)
        config.dtype = dtype
        config.architectures = [type(self._model).__name__]
        config.save_pretrained(folder)
        generation = getattr(self._model, "generation_config", None)
        if generation is not None:
            generation.to_json_file(folder / "generation_config.json")
