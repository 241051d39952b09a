"""The files of a quantized model, which only its own library can read and write."""

from collections.abc import Mapping

from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.formats import Converted, Names, WeightFormat
from shardir.support.errors import ShardirError


class QuantizedFormat(WeightFormat):
    """Refuses safetensors files. Checkpoints, and an adapter's own files, do not come here."""

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        raise ShardirError(
            "safetensors cannot be loaded into a model that is quantized already; build it with "
            "from_pretrained, under shardir.lazy_init() if it is large"
        )

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        raise ShardirError(
            "only its own library can write a quantized model; get state = step.full_state_dict() "
            "on every rank, and call model.save_pretrained(path, state_dict=state) on one"
        )
