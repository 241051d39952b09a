"""A PEFT model loads its base model's files and its adapter's, and saves the adapter alone."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, PeftType, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer

from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored, one_chunk
from shardir.checkpoint.deferred import Deferred
from shardir.checkpoint.files import Folder
from shardir.checkpoint.formats import Converted, Names, WeightFormat
from shardir.support.errors import ShardirError

_PREFIX = "base_model.model."
"""Begins the names in an adapter's file."""

_PROMPT = "prompt_embeddings"

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
"""What PEFT inserts into the name of a base model's weight, or of its trainable copy."""


def base_of(model: Any) -> torch.nn.Module:
    """transformers' `add_adapter` puts the adapter into the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


class PeftFormat(WeightFormat):
    def __init__(self, model: Any, base_format: WeightFormat) -> None:
        self._model, self._base_format = model, base_format

    def read(self, folder: Folder) -> dict[str, Stored]:
        has_base = folder.has(safetensors.FILE) or folder.has(safetensors.INDEX)
        if not folder.has(safetensors.ADAPTER):
            return super().read(folder)
        return (super().read(folder) if has_base else {}) | safetensors.read_file(
            folder, safetensors.ADAPTER
        )

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        known = {name for tied in names for name in tied}
        in_memory = self._adapter_names(known)
        is_own = {
            key: key in in_memory or key.startswith(_PREFIX) or self._is_wrapped(key, known)
            for key in tensors
        }
        own = {in_memory.get(key, key): stored for key, stored in tensors.items() if is_own[key]}
        base = {key: stored for key, stored in tensors.items() if not is_own[key]}
        if not base:
            return Converted(own, optional=known - set(in_memory.values()))
        if not own:
            self._refuse_stale_adapter()
        converted = self._base_to_model(base, names)
        return converted._replace(tensors=converted.tensors | own)

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        return {
            (_folder_of(adapter) / safetensors.ADAPTER).as_posix(): self._adapter(
                adapter, tensors, embeddings="auto"
            )
            for adapter in self._model.peft_config
        }

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        base = base_of(self._model)
        loader = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for adapter, config in _inference_configs(self._model).items():
            config.base_model_name_or_path = (
                config.base_model_name_or_path or vars(base).get("name_or_path") or None
            )
            config.save_pretrained(
                folder / _folder_of(adapter), auto_mapping_dict=None if config.task_type else loader
            )
        if isinstance(self._model, PeftModel):
            self._model.create_or_update_model_card(str(folder))

    def _adapter(
        self, adapter: str, tensors: Mapping[str, Stored], embeddings: Any
    ) -> dict[str, Stored]:
        """What PEFT picks from a state dict for an adapter's file."""
        deferred = {name: Deferred.of(stored) for name, stored in tensors.items()}
        table = _prompt_table(adapter, tensors)
        model = _for_inference(self._model) if table else self._model
        picked = get_peft_model_state_dict(
            model, deferred, adapter, save_embedding_layers=embeddings
        )
        if table:
            picked[_PROMPT] = deferred[table]
        prefix = "" if isinstance(self._model, PeftModel) else _PREFIX
        return {prefix + name: _stored(tensor) for name, tensor in picked.items()}

    def _adapter_names(self, known: set[str]) -> dict[str, str]:
        """The model's name for each name in the active adapter's file."""
        adapter = self._active_adapter()
        if self._model.peft_config[adapter].is_prompt_learning and not _prompt_table(
            adapter, known
        ):
            return {}  # the file holds the output of a prompt encoder, and not its weights
        tensors = {name: Stored((), torch.float32, [], (name,)) for name in known}
        picked = self._adapter(adapter, tensors, embeddings=False)
        return {key: stored.sources[0] for key, stored in picked.items() if stored.sources}

    def _active_adapter(self) -> str:
        active: Any = (
            self._model.active_adapters
        )  # a property in PEFT, and a method in transformers
        return (active if isinstance(self._model, PeftModel) else active())[0]

    def _is_wrapped(self, key: str, known: set[str]) -> bool:
        """Whether the key is a name of the model's own state dict that the base model alone does not have."""
        return key in known and self._base_name(key) != key

    def _base_name(self, name: str) -> str:
        if isinstance(self._model, PeftModel):
            name = name.removeprefix(
                "base_model." if self._model.active_peft_config.is_prompt_learning else _PREFIX
            )
        return _WRAPPERS.sub("", name)

    def _base_to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        base_names = {name: self._base_name(name) for tied in names for name in tied}
        groups = [[base_names[name] for name in tied] for tied in names]
        found, optional, on_loaded = self._base_format.to_model(tensors, groups)
        for tied in (
            groups
        ):  # files hold a tied weight once, but a trainable copy may go by any of its names
            if present := [found[name] for name in tied if name in found]:
                found |= {name: present[0] for name in tied if name not in found}
        expected = set(base_names.values())
        unexpected = {key: stored for key, stored in found.items() if key not in expected}
        return Converted(
            tensors={name: found[base] for name, base in base_names.items() if base in found}
            | unexpected,
            optional={name for name, base in base_names.items() if base in optional}
            | self._lora_weights(names),
            on_loaded=on_loaded,
        )

    def _lora_weights(self, names: Names) -> set[str]:
        """Their initial values do not depend on the base weights. Other methods' may, so a load lists those."""
        layers = [
            (path, layer)
            for path, layer in self._model.named_modules()
            if isinstance(layer, BaseTunerLayer)
        ]
        parts = [
            f"{path}.{part}."
            for path, layer in layers
            for part in layer.adapter_layer_names
            if "lora_" in part
        ]
        return {name for tied in names for name in tied if name.startswith(tuple(parts))}

    def _refuse_stale_adapter(self) -> None:
        for config in self._model.peft_config.values():
            if option := _option_that_reads_the_base(config):
                raise ShardirError(
                    f"{option} started the adapter from the base weights that this load would replace; "
                    "build the base model with from_pretrained instead"
                )


def _option_that_reads_the_base(config: Any) -> str | None:
    if config.peft_type != PeftType.LORA:
        return None
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        return f"init_lora_weights={config.init_lora_weights!r}"
    return next(
        (option for option in ("use_dora", "trainable_token_indices") if getattr(config, option)),
        None,
    )


def _folder_of(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def _prompt_table(adapter: str, names: Iterable[str]) -> str | None:
    """The weight that is itself the learned prompt, where the prompt encoder is a plain table."""
    encoder = [name for name in names if name.startswith(f"prompt_encoder.{adapter}.")]
    return encoder[0] if encoder == [f"prompt_encoder.{adapter}.embedding.weight"] else None


def _for_inference(model: Any) -> Any:
    """A shallow copy, for which PEFT does not run the prompt encoder."""
    twin = copy.copy(model)
    twin.peft_config = _inference_configs(model)
    return twin


def _inference_configs(model: Any) -> dict[str, Any]:
    configs = copy.deepcopy(model.peft_config)
    for config in configs.values():
        config.inference_mode = True
    return configs


def _stored(tensor: torch.Tensor) -> Stored:
    """PEFT computes a prompt encoder's output from the model itself, and not from the state dict."""
    if isinstance(tensor, Deferred):
        return tensor.stored
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return one_chunk(tuple(values.shape), values.dtype, lambda: values, ())
