"""Loading onto any layout. Nothing changes until every rank has verified all that it needs."""

import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch

from shardir.checkpoint import manifest, metadata, safetensors
from shardir.checkpoint.chunks import Stored, blocks_of, fill, needed
from shardir.checkpoint.files import Folder
from shardir.checkpoint.formats import Converted, WeightFormat
from shardir.checkpoint.hooks import CheckpointHooks, Record
from shardir.checkpoint.matching import (
    Reads,
    are_equal,
    match,
    match_weights,
    model_within,
    without_old_buffers,
)
from shardir.checkpoint.reader import CheckpointReader
from shardir.comm.agreement import Exchange, together
from shardir.runtime.sharded_state import ShardedState, Variable, listed
from shardir.support.errors import ShardirError


class LoadPlan(NamedTuple):
    """All that a load will change, once every rank has verified its own plan."""

    reads: Reads
    resets: list[Variable]
    """Optimizer state that starts afresh, since its parameter was frozen at the save."""
    record: Record | None = None
    """None if only weights are loaded."""
    save_id: str = ""
    """Shows whether all ranks have read the same checkpoint."""
    on_loaded: Callable[[], object] = lambda: None


class Load:
    """One load. `path` is a folder, or the file in it to start from."""

    def __init__(
        self,
        state: ShardedState,
        path: Path,
        weight_format: WeightFormat,
        hooks: CheckpointHooks,
        *,
        weights_only: bool,
        strict: bool,
    ) -> None:
        self._state = state
        self._path = path
        self._format = weight_format
        self._weights_only = weights_only
        self._strict = strict
        self._hooks = hooks
        is_entry = path.suffix == ".safetensors" or path.name in (metadata.NAME, safetensors.INDEX)
        self._file = path.name if is_entry and os.path.isfile(path) else None
        self._folder = Folder(path.parent if self._file else path)

    def run(self, exchange: Exchange, vet: Callable[[Record], object]) -> Record | None:
        """Loads the state, and returns the record if it came with one. It is collective.

        `vet` may refuse the record, before anything has changed.
        """
        with closing(self._folder):
            plan, save_ids = together(
                exchange, lambda: self._prepare(vet), lambda plan: plan.save_id
            )
            if len(set(save_ids)) > 1:
                raise ShardirError(
                    f"the ranks see different checkpoints at {self._path}; all must read one "
                    "shared folder"
                )
            together(exchange, lambda: self._apply(plan))
        return plan.record

    def _prepare(self, vet: Callable[[Record], object]) -> LoadPlan:
        """Returns the plan, after it has verified every chunk that this process will read."""
        if not os.path.isdir(self._folder.path):
            raise ShardirError(f"cannot load {self._path}: there is no such folder")
        if self._file:
            is_checkpoint = self._file == metadata.NAME
        else:
            is_checkpoint = self._folder.has(metadata.NAME)
        plan = self._plan_checkpoint(vet) if is_checkpoint else self._plan_safetensors()
        for value, stored in plan.reads:
            for chunk in needed(stored, blocks_of(self._state, value)):
                chunk.verify()
        by_name = {value.name: stored for value, stored in plan.reads}
        self._hooks.vet_weights(by_name, str(self._path))
        return plan

    def _apply(self, plan: LoadPlan) -> None:
        for value, stored in plan.reads:
            fill(blocks_of(self._state, value), stored)
        for value in plan.resets:
            self._state.assign(value, torch.zeros(()).expand(value.shape))
        plan.on_loaded()

    def _plan_safetensors(self) -> LoadPlan:
        converted = self._read_safetensors()
        tensors = without_old_buffers(self._state, converted.tensors, self._path)
        reads = match_weights(self._state, tensors, self._path, self._strict, converted.optional)
        return LoadPlan(reads, [], on_loaded=converted.on_loaded)

    def _read_safetensors(self) -> Converted:
        if self._file:
            tensors = safetensors.read_file(self._folder, self._file)
        else:
            tensors = self._format.read(self._folder)
        return self._format.to_model(tensors, [value.names for value in self._state.weights])

    def _plan_checkpoint(self, vet: Callable[[Record], object]) -> LoadPlan:
        reader = CheckpointReader(self._folder)
        tensors = reader.tensors()
        record = reader.record()
        if record and not self._weights_only:
            vet(record)
            self._state = self._hooks.before_load(self._state, record, tensors)
        slots = {name: tensors.pop(name) for name in record["slots"]} if record else {}
        # Without a record, other code wrote the checkpoint, and the model may be nested in it.
        weights = tensors if record else model_within(self._state, tensors)
        reads = match_weights(self._state, weights, self._path, self._strict)
        if not self._file:
            self._refuse_later_export(reads, reader.save_id)
        if record is None or self._weights_only:
            return LoadPlan(reads, [], None, reader.save_id)
        kept, fresh = _sort_slots(self._state, record["slots"], self._path)
        reads += match(self._state, kept, slots, self._path)
        return LoadPlan(reads, fresh, record, reader.save_id)

    def _refuse_later_export(self, reads: Reads, save_id: str) -> None:
        """Raises if other weights were exported to the folder after the checkpoint was saved.

        Loading the folder would then silently restore the older ones.
        """
        folder = self._folder.path
        candidates = (folder / name for name in safetensors.ENTRY_FILES)
        exports = [path for path in candidates if os.path.isfile(path)]
        # Our own exports leave a marker, since a copy of the folder need not keep the files' times.
        if exports and not self._folder.has(manifest.export_marker(save_id)):
            saved_at = os.path.getmtime(folder / metadata.NAME)
            exports = [path for path in exports if os.path.getmtime(path) > saved_at]
        if exports and not self._equals_export(reads):
            raise ShardirError(
                f"{folder} holds a checkpoint, and other weights that were written later; load "
                f"{folder / metadata.NAME} for the checkpoint, or {exports[-1]} for the later "
                "weights"
            )

    def _equals_export(self, reads: Reads) -> bool:
        """Whether the folder's safetensors hold the checkpoint's weights, in their own dtype."""
        try:
            exported: Mapping[str, Stored] = self._read_safetensors().tensors
        except ShardirError:
            return False
        return all(
            are_equal(self._state, value, stored, exported[name], exported[name].dtype)
            for value, stored in reads
            for name in value.names
            if name in exported
        )


def _sort_slots(
    state: ShardedState, saved: Mapping[str, str | None], path: Path
) -> tuple[list[Variable], list[Variable]]:
    """Returns the optimizer's slots that the checkpoint has, and those that start afresh.

    `saved` gives the parameter of each saved slot. It raises if a parameter has only some of its
    slots there.
    """
    owners = set(saved.values()) - {None}
    absent = [value for value in state.slots if value.name not in saved]
    if missing := [value.name for value in absent if value.best.of in owners]:
        raise ShardirError(
            f"{path} is missing {listed(missing)}, so another optimizer wrote it; "
            "pass weights_only=True to load the weights alone"
        )
    kept = [value for value in state.slots if value.name in saved]
    return kept, [value for value in absent if value.best.of]
