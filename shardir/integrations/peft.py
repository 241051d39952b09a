"""A PEFT model's files: it loads its base model's and its adapter's, and saves the adapter alone.

Both kinds of weight have other names on disk:

    in memory                                       on disk
    base_model.model.q_proj.base_layer.weight       q_proj.weight
    base_model.model.q_proj.lora_A.default.weight   base_model.model.q_proj.lora_A.weight

PEFT's own `get_peft_model_state_dict` picks and renames the adapter's weights. It runs on deferred
tensors, which read nothing.
"""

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
from shardir.checkpoint.deferred import DeferredRead
from shardir.checkpoint.files import Folder
from shardir.checkpoint.formats import Converted, Names, WeightFormat
from shardir.support.errors import ShardirError

_PREFIX = "base_model.model."
"""Begins the names in an adapter's file."""

_PROMPT = "prompt_embeddings"
"""The name of a learned prompt in an adapter's file."""

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")
"""What PEFT inserts into the name of a base model's weight, or of its trainable copy."""


def base_of(model: Any) -> torch.nn.Module:
    """Returns the model that is adapted. After transformers' `add_adapter`, that is `model`."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


class PeftFormat(WeightFormat):
    """Reads and writes an adapter's files, and leaves the base model's to `base_format`."""

    def __init__(self, model: Any, base_format: WeightFormat) -> None:
        self._model = model
        self._base_format = base_format

    def read(self, folder: Folder) -> dict[str, Stored]:
        if not folder.has(safetensors.ADAPTER):
            return super().read(folder)
        has_base = folder.has(safetensors.FILE) or folder.has(safetensors.INDEX)
        base = super().read(folder) if has_base else {}
        return base | safetensors.read_file(folder, safetensors.ADAPTER)

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        known = {name for tied in names for name in tied}
        in_memory = self._adapter_names(known)
        own: dict[str, Stored] = {}
        base: dict[str, Stored] = {}
        for key, stored in tensors.items():
            if key in in_memory or key.startswith(_PREFIX) or self._is_wrapped(key, known):
                own[in_memory.get(key, key)] = stored
            else:
                base[key] = stored
        if not base:
            return Converted(own, optional=known - set(in_memory.values()))
        if not own:
            self._refuse_stale_adapter()
        converted = self._base_to_model(base, names)
        return converted._replace(tensors=converted.tensors | own)

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        files = {}
        for adapter in self._model.peft_config:
            path = _folder_of(adapter) / safetensors.ADAPTER
            files[path.as_posix()] = self._adapter_file(adapter, tensors, embeddings="auto")
        return files

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        base = base_of(self._model)
        loader = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for adapter, config in _inference_configs(self._model).items():
            if not config.base_model_name_or_path:
                config.base_model_name_or_path = vars(base).get("name_or_path") or None
            # Without a task, `AutoPeftModel` needs to be told the base model's class.
            mapping = None if config.task_type else loader
            config.save_pretrained(folder / _folder_of(adapter), auto_mapping_dict=mapping)
        if isinstance(self._model, PeftModel):
            self._model.create_or_update_model_card(str(folder))

    def _adapter_file(
        self, adapter: str, tensors: Mapping[str, Stored], embeddings: Any
    ) -> dict[str, Stored]:
        """Returns what PEFT picks from the state dict `tensors` for an adapter's file."""
        deferred = {name: DeferredRead.of(stored) for name, stored in tensors.items()}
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
        """Returns the model's name for each name in the active adapter's file."""
        adapter = self._active_adapter()
        learns_prompt = self._model.peft_config[adapter].is_prompt_learning
        if learns_prompt and not _prompt_table(adapter, known):
            return {}  # the file holds the output of a prompt encoder, and not its weights
        # PEFT renames only on a save. So save empty tensors, each with its name as its source.
        labelled = {name: Stored((), torch.float32, [], (name,)) for name in known}
        picked = self._adapter_file(adapter, labelled, embeddings=False)
        return {key: stored.sources[0] for key, stored in picked.items() if stored.sources}

    def _active_adapter(self) -> str:
        if isinstance(self._model, PeftModel):
            return self._model.active_adapters[0]
        return self._model.active_adapters()[0]  # in transformers it is a method

    def _is_wrapped(self, key: str, known: set[str]) -> bool:
        """Returns whether `key` is a name that the model has, and the base model alone has not."""
        return key in known and self._base_name(key) != key

    def _base_name(self, name: str) -> str:
        """Returns the name that a weight of the model had before the model was adapted."""
        if isinstance(self._model, PeftModel):
            learns_prompt = self._model.active_peft_config.is_prompt_learning
            name = name.removeprefix("base_model." if learns_prompt else _PREFIX)
        return _WRAPPERS.sub("", name)

    def _base_to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        """Returns the tensors of the base model's files, under the adapted model's names."""
        base_names = {name: self._base_name(name) for tied in names for name in tied}
        groups = [[base_names[name] for name in tied] for tied in names]
        found, optional, on_loaded = self._base_format.to_model(tensors, groups)
        # Files hold a tied weight once, but a trainable copy may go by any of its names.
        for tied in groups:
            present = [found[name] for name in tied if name in found]
            if present:
                found |= {name: present[0] for name in tied if name not in found}
        expected = set(base_names.values())
        placed = {name: found[base] for name, base in base_names.items() if base in found}
        unexpected = {key: stored for key, stored in found.items() if key not in expected}
        may_lack = {name for name, base in base_names.items() if base in optional}
        return Converted(placed | unexpected, may_lack | self._lora_weights(names), on_loaded)

    def _lora_weights(self, names: Names) -> set[str]:
        """Returns the names of LoRA's own weights, which a load of the base may leave as they are.

        Other methods' initial values may depend on the base weights, so a load reports those.
        """
        prefixes = tuple(
            f"{path}.{part}."
            for path, layer in self._model.named_modules()
            if isinstance(layer, BaseTunerLayer)
            for part in layer.adapter_layer_names
            if "lora_" in part
        )
        return {name for tied in names for name in tied if name.startswith(prefixes)}

    def _refuse_stale_adapter(self) -> None:
        """Raises if an adapter's initial values were computed from the present base weights."""
        for config in self._model.peft_config.values():
            if option := _option_that_reads_the_base(config):
                raise ShardirError(
                    f"{option} started the adapter from the base weights that this load would "
                    "replace; build the base model with from_pretrained instead"
                )


def _option_that_reads_the_base(config: Any) -> str | None:
    """Returns the option, if any, by which a LoRA adapter starts from the base weights."""
    if config.peft_type != PeftType.LORA:
        return None
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        return f"init_lora_weights={config.init_lora_weights!r}"
    for option in ("use_dora", "trainable_token_indices"):
        if getattr(config, option):
            return option
    return None


def _folder_of(adapter: str) -> Path:
    return Path("" if adapter == "default" else adapter)


def _prompt_table(adapter: str, names: Iterable[str]) -> str | None:
    """Returns the name of the weight that is itself the learned prompt, if there is one.

    That is so where the prompt encoder is a plain table.
    """
    encoder = [name for name in names if name.startswith(f"prompt_encoder.{adapter}.")]
    return encoder[0] if encoder == [f"prompt_encoder.{adapter}.embedding.weight"] else None


def _for_inference(model: Any) -> Any:
    """Returns a shallow copy of the model, for which PEFT does not run the prompt encoder."""
    twin = copy.copy(model)
    twin.peft_config = _inference_configs(model)
    return twin


def _inference_configs(model: Any) -> dict[str, Any]:
    configs = copy.deepcopy(model.peft_config)
    for config in configs.values():
        config.inference_mode = True
    return configs


def _stored(tensor: torch.Tensor) -> Stored:
    """Returns an entry of an adapter's file as a stored tensor.

    All are deferred but a prompt encoder's output, which PEFT computes from the model itself.
    """
    if isinstance(tensor, DeferredRead):
        return tensor.stored
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return one_chunk(tuple(values.shape), values.dtype, lambda: values, ())
