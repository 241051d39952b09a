"""Deciding which stored tensor each of the model's weights is loaded from, and telling what is left out."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch

from shardir.checkpoint.chunks import Stored, fill, needed
from shardir.runtime.sharded_state import ShardedState, Variable, listed, match_names
from shardir.support.errors import ShardirError, ShardirWarning, did_you_mean

Reads = list[tuple[Variable, Stored]]

_MOST_LISTED = 10


def match(
    state: ShardedState, values: Sequence[Variable], tensors: Mapping[str, Stored], path: Path
) -> Reads:
    """The values that `tensors` has. It raises if a shape differs, or if tied names hold different values."""

    def same(value: Variable, first: str, second: str) -> bool:
        return are_equal(state, value, tensors[first], tensors[second], value.best.dtype)

    shapes = {name: stored.shape for name, stored in tensors.items()}
    return [
        (value, tensors[name])
        for value, name in match_names(values, shapes, str(path), same, strict=False)
    ]


def match_weights(
    state: ShardedState,
    tensors: Mapping[str, Stored],
    path: Path,
    strict: bool,
    optional: Collection[str] = (),
) -> Reads:
    """`match` for the model. A name that only one side has is an error if `strict`, and otherwise a warning."""
    known = {name for value in state.weights for name in value.names}
    absent = [
        value.name for value in state.weights if not any(name in tensors for name in value.names)
    ]
    missing, unexpected = (
        [n for n in absent if n not in optional],
        [n for n in tensors if n not in known],
    )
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
    """The model's part of a checkpoint that others saved, which may nest it under keys beside an optimizer's."""
    names = {name for value in state.weights for name in value.names}
    votes: dict[str, int] = {"": 0}
    for key in tensors:
        for start in (0, *(i + 1 for i, letter in enumerate(key) if letter == ".")):
            if key[start:] in names:
                votes[key[:start]] = votes.get(key[:start], 0) + 1
    prefix = max(votes, key=lambda p: (votes[p], "model" in p.split("."), -len(p)))
    inside = {
        key.removeprefix(prefix): stored
        for key, stored in tensors.items()
        if key.startswith(prefix)
    }
    roots = {name.partition(".")[0] for name in names}
    return {
        name: stored
        for name, stored in inside.items()
        if (root := name.partition(".")[0]) in roots
        or root.isdigit()
        or (prefix and not root.startswith("optim"))
    }


def without_old_buffers(
    state: ShardedState, tensors: dict[str, Stored], path: Path
) -> dict[str, Stored]:
    """Published files keep masks and rotary tables that the model's code has since stopped saving.

    They belong to a module of the model that has no weights of its own, or are one of its constants.
    """
    names = {name for value in state.weights for name in value.names}
    owners = {name.rpartition(".")[0] for name in names}
    containers = {
        name[:i] for name in names for i, letter in enumerate(name) if letter == "."
    } - owners
    old = [
        n
        for n in tensors
        if n not in names and (n in state.entries or n.rpartition(".")[0] in containers)
    ]
    if old:
        _warn(f"{path} has {listed(old)}, which the model does not save; skipped")
    return {name: stored for name, stored in tensors.items() if name not in old}


def are_equal(
    state: ShardedState, value: Variable, first: Stored, second: Stored, dtype: torch.dtype
) -> bool:
    """Whether two stored tensors agree in `dtype`, wherever this process holds `value`."""
    if first is second or first.shape != second.shape:
        return first is second
    copies = []
    for stored in (first, second):
        boxes = dict.fromkeys((box.offsets, box.sizes) for _, box, _ in state.blocks(value.best))
        blocks = [
            (offsets, torch.empty(sizes, dtype=dtype, device="cpu")) for offsets, sizes in boxes
        ]
        for chunk in needed(stored, blocks):
            chunk.verify()
        fill(blocks, stored)
        copies.append([block for _, block in blocks])
    return all(map(torch.equal, *copies))


def _warn(message: str) -> None:
    warnings.warn(message, ShardirWarning, stacklevel=2)
