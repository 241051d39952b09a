"""What the models and trainers of transformers, PEFT, TRL and accelerate need, with every patch.

A session reaches this package through `LIBRARIES`. Most modules here import their library, so
each is loaded only for a model that uses it.
"""

import sys

import torch

from shardir.checkpoint.formats import WeightFormat
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.integrations.configured import ConfiguredFormat
from shardir.integrations.multimodal import two_steps
from shardir.integrations.prologue import prologue_of
from shardir.integrations.quantized import QuantizedFormat
from shardir.integrations.saving import make_saving_collective
from shardir.session.libraries import Libraries


def weight_format(model: torch.nn.Module) -> WeightFormat:
    """Returns how the model's own library keeps its weights on disk."""
    if "peft" in sys.modules and getattr(model, "peft_config", None):
        from shardir.integrations.peft import PeftFormat, base_of

        return PeftFormat(model, _base_format(base_of(model)))
    return _base_format(model)


def _base_format(model: torch.nn.Module) -> WeightFormat:
    if any(tensor.part for tensor in tensors_in(model)):
        return QuantizedFormat(model)
    if "transformers.core_model_loading" in sys.modules:  # every model of transformers 5 imports it
        from shardir.integrations.transformers import PreTrainedModel, TransformersFormat

        if isinstance(model, PreTrainedModel):
            return TransformersFormat(model)
    return ConfiguredFormat(model)


def pad_token_of(model: torch.nn.Module) -> int | None:
    """Returns the padding token in a Hugging Face model's configuration."""
    token = getattr(getattr(model, "config", None), "pad_token_id", None)
    return token if isinstance(token, int) and token >= 0 else None


def note_global_loss(rows: int) -> None:
    """Tells accelerate's gathers that every rank has just got the loss of `rows` global rows."""
    if "accelerate" in sys.modules:
        from shardir.integrations import accelerate

        accelerate.note_global_loss(rows)


LIBRARIES = Libraries(
    weight_format, pad_token_of, make_saving_collective, note_global_loss, two_steps, prologue_of
)
