"""The files of a quantized model, which only its own library can read and write."""

from collections.abc import Mapping
from pathlib import Path

import torch

from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.formats import Converted, Names, WeightFormat
from shardir.comm.world import World
from shardir.integrations.saving import save_from_rank_0
from shardir.support.errors import ShardirError


class QuantizedFormat(WeightFormat):
    """Leaves safetensors to transformers. Checkpoints and an adapter's files do not come here."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        raise ShardirError(
            "safetensors cannot be loaded into a model that is quantized already; build it with "
            "from_pretrained, under shardir.lazy_init() if it is large"
        )

    def write_by_library(
        self, folder: Path, world: World, dtype: torch.dtype | None, max_shard_size: int | str
    ) -> bool:
        if not hasattr(type(self._model), "save_pretrained"):
            raise ShardirError(
                "only transformers can write a quantized model as safetensors; use save, or "
                "torch.save on the result of full_state_dict"
            )
        if dtype is not None:
            raise ShardirError("a quantized model cannot be saved in another dtype; leave it out")
        state = self._model.state_dict()
        save_from_rank_0(
            self._model, world, state, folder, state_dict=state, max_shard_size=max_shard_size
        )
        return True
