"""Any module that carries a Hugging Face configuration, as a user's wrapper around a pretrained body may."""

import copy
from pathlib import Path
from typing import Any

import torch

from shardir.checkpoint.formats import WeightFormat


class ConfiguredFormat(WeightFormat):
    def __init__(self, model: Any) -> None:
        self._model = model

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        if not hasattr(getattr(self._model, "config", None), "save_pretrained"):
            return
        config = copy.deepcopy(self._model.config)
        config.dtype, config.architectures = dtype, [type(self._model).__name__]
        config.save_pretrained(folder)
        if (generation := getattr(self._model, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")
