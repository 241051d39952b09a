"""The names and shapes that transformers gives a model's weights on disk.

They differ from those in memory by a prefix, by old names, and by tensors that are fused or split, such as experts.
The rules are transformers' own, and so is the code that applies them: it runs on deferred tensors, which read nothing.
"""

import copy
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shardir.checkpoint import safetensors
from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.deferred import Deferred
from shardir.checkpoint.formats import Converted, Names
from shardir.integrations.configured import ConfiguredFormat
from shardir.support.errors import ShardirError


class TransformersFormat(ConfiguredFormat):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._used_rules: list[Any] | None = None
        """The rules that the last load needed. A save undoes just those, as it does after `from_pretrained`."""

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        known = dict.fromkeys((name for tied in names for name in tied), True)
        rules = get_model_conversion_mapping(self._model)
        found = self._convert(tensors, known, rules)
        missing, unexpected = known.keys() - found.keys(), found.keys() - known.keys()
        reported = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self._model._adjust_missing_and_unexpected_keys(reported)
        return Converted(
            tensors={
                name: found[name]
                for name in found
                if name in known or name in reported.unexpected_keys
            },
            optional=(missing - reported.missing_keys) | self._never_saved(),
            on_loaded=partial(self._remember, rules),
        )

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        tied_on_load, never_saved = (
            self._model.get_expanded_tied_weights_keys(all_submodels=True),
            self._never_saved(),
        )
        kept = [
            name
            for tied in names
            for name in [n for n in tied if n not in tied_on_load] or tied[:1]
        ]
        deferred: dict[str, Any] = {
            name: Deferred.of(tensors[name]) for name in kept if name not in never_saved
        }
        model = copy.copy(self._model)  # the user's model stays as it is
        if self._used_rules is not None:
            model._weight_conversions = self._used_rules
        with _converting("the weights to their names on disk"):
            on_disk: dict[str, Any] = revert_weight_conversion(model, deferred)
            return {safetensors.FILE: {name: tensor.stored for name, tensor in on_disk.items()}}

    def _convert(
        self, tensors: Mapping[str, Stored], known: dict[str, bool], rules: list[Any]
    ) -> dict[str, Stored]:
        """Renames each tensor, or hands it to the converter that makes one or more of the model's weights from it."""
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }
        found: dict[str, Stored] = {}
        groups: dict[str, Any] = {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(
                key, renamings, converters, self._model.base_model_prefix, known
            )
            if name not in known:
                found[key] = tensors[key]
            elif pattern is None:
                found.setdefault(name, tensors[key])
            else:
                if name not in groups:
                    groups[name] = copy.deepcopy(by_pattern[pattern])
                groups[name].add_tensor(name, key, pattern, Deferred.of(tensors[key]))
        for name, converter in groups.items():
            found |= self._run(name, converter)
        return found

    def _run(self, name: str, converter: Any) -> dict[str, Stored]:
        with _converting(f"the stored tensors into {name!r}"):
            results = converter.convert(name, model=self._model, config=self._model.config)
            return {
                key: (value[0] if isinstance(value, list) else value).stored
                for key, value in results.items()
            }

    def _remember(self, rules: list[Any]) -> None:
        self._used_rules = [rule for rule in rules if rule.was_used()]

    def _never_saved(self) -> set[str]:
        return set(self._model._keys_to_ignore_on_save or ())


@contextmanager
def _converting(what: str) -> Generator[None]:
    try:
        yield
    except Exception as error:
        raise ShardirError(f"transformers cannot convert {what}: {error}") from error
