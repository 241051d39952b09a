"""Deciding which stored tensor each weight is loaded from, and reporting what is left out."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from shardir.checkpoint.chunks import Stored, fill, needed
from shardir.runtime.sharded_state import (
    ShardedState,
    Variable,
    listed,
    match_names,
    require_packed_alike,
)
from shardir.support.errors import ShardirError, ShardirWarning, did_you_mean

Reads = list[tuple[Variable, Stored]]
"""Each variable that a load fills, with the tensor that it is filled from."""

_MOST_LISTED = 10


def match(
    state: ShardedState, values: Sequence[Variable], tensors: Mapping[str, Stored], path: Path
) -> Reads:
    """Pairs those of `values` that `tensors` has with their tensors.

    Raises if a shape differs, or if tied names hold different values.
    """

    def same(value: Variable, first: str, second: str) -> bool:
        return are_equal(state, value, tensors[first], tensors[second], value.best.dtype)

    shapes = {name: stored.shape for name, stored in tensors.items()}
    matches = match_names(values, shapes, str(path), same, strict=False)
    for value, name in matches:
        require_packed_alike(value, tensors[name].dtype, str(path))
    return [(value, tensors[name]) for value, name in matches]


def match_weights(
    state: ShardedState,
    tensors: Mapping[str, Stored],
    path: Path,
    strict: bool,
    optional: Collection[str] = (),
) -> Reads:
    """Pairs the model's weights with their tensors, as `match` does.

    A name that only one side has is an error if `strict`, and otherwise a warning. The weights in
    `optional` may be absent.
    """
    known = _weight_names(state)
    absent = [value.name for value in state.weights if tensors.keys().isdisjoint(value.names)]
    missing = [name for name in absent if name not in optional]
    unexpected = [name for name in tensors if name not in known]
    if absent and len(absent) == len(state.weights):
        raise ShardirError(
            f"nothing in {path} matches the model: it is missing {listed(absent)}, "
            f"and has {listed(unexpected) or 'no tensors'}{did_you_mean(absent[0], unexpected)}"
        )
    if strict:
        _refuse_differences(path, missing, unexpected)
    reads = match(state, state.weights, tensors, path)
    if missing:
        _warn(f"{path} lacks {listed(missing, _MOST_LISTED)}; the model keeps its own values there")
    if unexpected:
        _warn(f"{path} has {listed(unexpected, _MOST_LISTED)}, which the model lacks; skipped")
    return reads


def _refuse_differences(path: Path, missing: Sequence[str], unexpected: Sequence[str]) -> None:
    way_out = "(strict=False loads the rest)"
    if missing:
        raise ShardirError(
            f"{path} is missing {listed(missing)} {way_out}{did_you_mean(missing[0], unexpected)}"
        )
    if unexpected:
        raise ShardirError(
            f"{path} has the unexpected {listed(unexpected)}, which the model lacks {way_out}"
        )


def model_within(state: ShardedState, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the model's part of a checkpoint that other code has saved.

    That may nest the model under keys, beside an optimizer: of "app.model.fc.weight" and
    "app.optim.state.fc.weight.step", this returns the first, as "fc.weight".
    """
    names = _weight_names(state)
    prefix = _model_prefix(names, tensors)
    roots = {name.partition(".")[0] for name in names}

    def is_weight(name: str) -> bool:
        # Weights that this model lacks stay too, so that the load can report them.
        root = name.partition(".")[0]
        return root in roots or root.isdigit() or (bool(prefix) and not root.startswith("optim"))

    inside = {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}
    return {name: stored for name, stored in inside.items() if is_weight(name)}


def _model_prefix(names: Collection[str], keys: Iterable[str]) -> str:
    """Returns the prefix under which most of the model's names are among the keys.

    In a tie, one with the word "model" wins, and then the shortest.
    """
    votes: dict[str, int] = {"": 0}
    for key in keys:
        for start in (0, *(dot + 1 for dot in _dots(key))):
            if key[start:] in names:
                votes[key[:start]] = votes.get(key[:start], 0) + 1
    return max(votes, key=lambda each: (votes[each], "model" in each.split("."), -len(each)))


def without_old_buffers(
    state: ShardedState, tensors: dict[str, Stored], path: Path
) -> dict[str, Stored]:
    """Returns the tensors without the buffers that the model's code has stopped saving, and warns.

    Published files keep such masks and rotary tables. Each is one of the model's constants, or
    belongs to a module that has weights only in its submodules.
    """
    names = _weight_names(state)
    modules = {name[:dot] for name in names for dot in _dots(name)}
    containers = modules - {_module_of(name) for name in names}
    unknown = (name for name in tensors if name not in names)
    old = [name for name in unknown if name in state.entries or _module_of(name) in containers]
    if old:
        _warn(f"{path} has {listed(old)}, which the model does not save; skipped")
    return {name: stored for name, stored in tensors.items() if name not in old}


def are_equal(
    state: ShardedState, value: Variable, first: Stored, second: Stored, dtype: torch.dtype
) -> bool:
    """Whether two stored tensors agree in `dtype`, wherever this process holds `value`."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    ours = _read_own_part(state, value, first, dtype)
    theirs = _read_own_part(state, value, second, dtype)
    return all(map(torch.equal, ours, theirs))


def _read_own_part(
    state: ShardedState, value: Variable, stored: Stored, dtype: torch.dtype
) -> list[torch.Tensor]:
    """Verifies and reads the blocks of `stored` in which this process holds `value`."""
    boxes = dict.fromkeys((box.offsets, box.sizes) for _, box, _ in state.blocks(value.best))
    blocks = [(offsets, torch.empty(sizes, dtype=dtype, device="cpu")) for offsets, sizes in boxes]
    for chunk in needed(stored, blocks):
        chunk.verify()
    fill(blocks, stored)
    return [block for _, block in blocks]


def _weight_names(state: ShardedState) -> set[str]:
    return {name for value in state.weights for name in value.names}


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _dots(name: str) -> list[int]:
    return [index for index, letter in enumerate(name) if letter == "."]


def _warn(message: str) -> None:
    warnings.warn(message, ShardirWarning, stacklevel=2)
