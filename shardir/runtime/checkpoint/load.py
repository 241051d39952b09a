"""Loading onto any layout. Nothing changes until every rank has verified all that it needs."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardir.errors import ShardirError, ShardirWarning
from shardir.runtime.checkpoint import metadata, safetensors
from shardir.runtime.checkpoint.chunks import Stored, blocks_of, fill, needed
from shardir.runtime.checkpoint.files import Folder
from shardir.runtime.checkpoint.reader import Reader
from shardir.runtime.distributed.agreement import Exchange, together
from shardir.runtime.state.sharded import ShardedState, Variable, listed, match_names

Record = dict[str, Any]


class Plan(NamedTuple):
    reads: list[tuple[Variable, Stored]]
    resets: list[Variable]
    """Optimizer state that starts afresh, since its parameter was frozen when the checkpoint was saved."""
    record: Record | None
    save_id: str = ""


def load(
    state: ShardedState,
    exchange: Exchange,
    path: Path,
    *,
    weights_only: bool,
    strict: bool,
    vet: Callable[[Record], object],
) -> Record | None:
    """Loads the state, and returns the record if it came with one. `vet` may refuse the record beforehand."""

    def prepare() -> Plan:
        plan = _plan(state, folder, path, weights_only, strict)
        if plan.record:
            vet(plan.record)
        for value, stored in plan.reads:
            for chunk in needed(stored, blocks_of(state, value)):
                chunk.verify()
        return plan

    def apply() -> None:
        for value, stored in plan.reads:
            fill(blocks_of(state, value), stored)
        for value in plan.resets:
            state.assign(value, torch.zeros(()).expand(value.shape))

    with closing(Folder(path.parent if _is_one_file(path) else path)) as folder:
        plan, save_ids = together(exchange, prepare, lambda plan: plan.save_id)
        if len(set(save_ids)) > 1:
            raise ShardirError(f"the ranks see different checkpoints at {path}; all must read one shared folder")
        together(exchange, apply)
    return plan.record


def _is_one_file(path: Path) -> bool:
    return path.suffix == ".safetensors" and os.path.isfile(path)


def _plan(state: ShardedState, folder: Folder, path: Path, weights_only: bool, strict: bool) -> Plan:
    def match(values: list[Variable], tensors: Mapping[str, Stored]) -> list[tuple[Variable, Stored]]:
        def same(value: Variable, first: str, second: str) -> bool:
            return tensors[first] is tensors[second] or _equal(state, value, tensors[first], tensors[second])

        shapes = {name: stored.shape for name, stored in tensors.items()}
        return [(value, tensors[name]) for value, name in match_names(values, shapes, str(path), same, strict)]

    if not os.path.isdir(folder.path):
        raise ShardirError(f"cannot load {path}: there is no such folder")
    if _is_one_file(path) or not folder.has(metadata.NAME):
        tensors = safetensors.read_file(folder, path.name) if _is_one_file(path) else safetensors.read_folder(folder)
        return Plan(match(state.weights, _without_old_buffers(state, tensors, path)), [], None)
    reader = Reader(folder)
    tensors, record = reader.tensors(), reader.record()
    if record is None:
        return Plan(match(state.weights, _model_within(state, tensors)), [], None, reader.save_id)
    slots = {name: tensors.pop(name) for name in record["slots"]}
    reads = match(state.weights, tensors)
    if weights_only:
        return Plan(reads, [], None, reader.save_id)
    kept, fresh = _sort_slots(state, record["slots"], path)
    return Plan(reads + match(kept, {v.name: slots[v.name] for v in kept}), fresh, record, reader.save_id)


def _sort_slots(
    state: ShardedState, saved: Mapping[str, str | None], path: Path
) -> tuple[list[Variable], list[Variable]]:
    """The optimizer's state that the checkpoint has, and that of the parameters for which it has none."""
    owners = set(saved.values()) - {None}
    if missing := [value.name for value in state.slots if value.best.of in owners and value.name not in saved]:
        raise ShardirError(
            f"{path} is missing {listed(missing)}, so another optimizer wrote it; "
            "pass weights_only=True to load the weights alone"
        )
    kept = [value for value in state.slots if value.name in saved]
    return kept, [value for value in state.slots if value.name not in saved and value.best.of]


def _model_within(state: ShardedState, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The model's part of a checkpoint that others saved, which may nest it under keys beside an optimizer's."""
    names = {name for value in state.weights for name in value.names}
    votes: dict[str, int] = {"": 0}
    for key in tensors:
        for start in (0, *(i + 1 for i, letter in enumerate(key) if letter == ".")):
            if key[start:] in names:
                votes[key[:start]] = votes.get(key[:start], 0) + 1
    prefix = max(votes, key=lambda p: (votes[p], "model" in p.split("."), -len(p)))
    inside = {key.removeprefix(prefix): stored for key, stored in tensors.items() if key.startswith(prefix)}
    roots = {name.partition(".")[0] for name in names}
    return {
        name: stored
        for name, stored in inside.items()
        if (root := name.partition(".")[0]) in roots or root.isdigit() or (prefix and not root.startswith("optim"))
    }


def _without_old_buffers(state: ShardedState, tensors: dict[str, Stored], path: Path) -> dict[str, Stored]:
    """Published files keep masks and rotary tables that the model's code has since stopped saving.

    They belong to a module of the model that has no weights of its own, or are one of its constants.
    """
    names = {name for value in state.weights for name in value.names}
    owners = {name.rpartition(".")[0] for name in names}
    containers = {name[:i] for name in names for i, letter in enumerate(name) if letter == "."} - owners
    old = [n for n in tensors if n not in names and (n in state.entries or n.rpartition(".")[0] in containers)]
    if old:
        warnings.warn(f"{path} has {listed(old)}, which the model does not save; skipped", ShardirWarning, stacklevel=2)
    return {name: stored for name, stored in tensors.items() if name not in old}


def _equal(state: ShardedState, value: Variable, first: Stored, second: Stored) -> bool:
    """Whether two stored tensors agree wherever this process holds `value`."""
    copies = []
    for stored in (first, second):
        blocks = [(box.offsets, torch.empty_like(block, device="cpu")) for _, box, block in state.blocks(value.best)]
        for chunk in needed(stored, blocks):
            chunk.verify()
        fill(blocks, stored)
        copies.append([block for _, block in blocks])
    return all(map(torch.equal, *copies))
