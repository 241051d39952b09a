"""The names and shapes that transformers gives a model's weights on disk.

They differ from those in memory by a prefix, by old names, and by tensors that are fused or split,
such as experts. The rules are transformers' own, and so is the code that applies them: it runs on
deferred tensors, which read nothing. Its public entry points, `from_pretrained` and
`save_pretrained`, need a whole model in memory, so this file calls the steps inside them.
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
from shardir.checkpoint.deferred import DeferredRead
from shardir.checkpoint.formats import Converted, Names
from shardir.integrations.configured import ConfiguredFormat
from shardir.support.errors import ShardirError


class TransformersFormat(ConfiguredFormat):
    """Reads and writes the files of a `PreTrainedModel` as transformers itself would."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._used_rules: list[Any] | None = None
        """The rules that the last load needed. A save undoes just those, as transformers does."""

    def to_model(self, tensors: Mapping[str, Stored], names: Names) -> Converted:
        # transformers expects a state dict, but only looks its names up.
        known = {name: True for tied in names for name in tied}
        rules = get_model_conversion_mapping(self._model)
        found = self._convert(tensors, known, rules)
        missing = known.keys() - found.keys()
        unexpected = found.keys() - known.keys()

        # The model strikes out the names that it has no objection to.
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self._model._adjust_missing_and_unexpected_keys(report)
        ignored = unexpected - report.unexpected_keys
        return Converted(
            tensors={name: stored for name, stored in found.items() if name not in ignored},
            optional=(missing - report.missing_keys) | self._never_saved(),
            on_loaded=partial(self._remember_used, rules),
        )

    def to_files(self, tensors: Mapping[str, Stored], names: Names) -> dict[str, dict[str, Stored]]:
        saved = self._names_to_save(names)
        deferred: dict[str, Any] = {name: DeferredRead.of(tensors[name]) for name in saved}
        model = copy.copy(self._model)  # the user's model stays as it is
        if self._used_rules is not None:
            model._weight_conversions = self._used_rules
        with _converting("the weights to their names on disk"):
            on_disk: dict[str, Any] = revert_weight_conversion(model, deferred)
            return {safetensors.FILE: {name: tensor.stored for name, tensor in on_disk.items()}}

    def _names_to_save(self, names: Names) -> list[str]:
        """Returns the names that the files must have, which are those that a load does not tie."""
        tied_on_load = self._model.get_expanded_tied_weights_keys(all_submodels=True)
        never_saved = self._never_saved()
        needed: list[str] = []
        for tied in names:
            needed += [name for name in tied if name not in tied_on_load] or tied[:1]
        return [name for name in needed if name not in never_saved]

    def _convert(
        self, tensors: Mapping[str, Stored], known: dict[str, bool], rules: list[Any]
    ) -> dict[str, Stored]:
        """Returns the stored tensors under the model's names. One that has no place keeps its own.

        Each is only renamed, or goes to the converter that makes one or more weights from it.
        """
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = self._model.base_model_prefix
        found: dict[str, Stored] = {}
        collecting: dict[str, Any] = {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, known)
            if name not in known:
                found[key] = tensors[key]
            elif pattern is None:
                found.setdefault(name, tensors[key])
            else:
                if name not in collecting:  # a converter keeps its inputs, so each weight needs one
                    collecting[name] = copy.deepcopy(by_pattern[pattern])
                collecting[name].add_tensor(name, key, pattern, DeferredRead.of(tensors[key]))
        for name, converter in collecting.items():
            found |= self._run_converter(name, converter)
        return found

    def _run_converter(self, name: str, converter: Any) -> dict[str, Stored]:
        with _converting(f"the stored tensors into {name!r}"):
            results = converter.convert(name, model=self._model, config=self._model.config)
            return {
                key: (value[0] if isinstance(value, list) else value).stored
                for key, value in results.items()
            }

    def _remember_used(self, rules: list[Any]) -> None:
        self._used_rules = [rule for rule in rules if rule.was_used()]

    def _never_saved(self) -> set[str]:
        return set(self._model._keys_to_ignore_on_save or ())


@contextmanager
def _converting(what: str) -> Generator[None]:
    """Reports any error in the block as transformers' failure to convert `what`."""
    try:
        yield
    except Exception as error:
        raise ShardirError(f"transformers cannot convert {what}: {error}") from error
