"""The `checkpoint-N` folders of a trainer, any of which a kill may have left half written."""

import json
import re
import shutil
from pathlib import Path

SHARDED = "shardir"
"""A folder inside a checkpoint: the optimizer's state and the weights that it trains, sharded."""

_STATE = "trainer_state.json"
"""The trainer writes this file last."""
_INCOMPLETE = "checkpoint-is-incomplete.txt"
"""transformers keeps this file in a folder while it saves on SIGTERM."""
_ASIDE = "replaced-"
"""Goes before the name of a checkpoint while another of the same step is being written."""
_NAME = re.compile(rf"(?P<aside>{_ASIDE})?checkpoint-(?P<step>\d+)")
_TRAINERS_OWN = re.compile(
    rf"{SHARDED}|(adapter_)?model.*\.safetensors.*|(optimizer|scheduler|scaler)\.pt|rng_state.*"
)
"""The files that belong to one save, and must never be carried over into another."""


def is_whole(folder: Path) -> bool:
    """Returns whether the save that last wrote to a checkpoint's folder came to its end."""
    try:
        json.loads((folder / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return not (folder / _INCOMPLETE).exists()


def checkpoints_in(run: Path) -> list[Path]:
    """Returns a run's checkpoints, whole or not, the latest first."""
    order: dict[Path, tuple[int, bool]] = {}
    for folder in run.glob("*"):
        match = _NAME.fullmatch(folder.name)
        if match and folder.is_dir():
            was_replaced = bool(match["aside"])
            order[folder] = (-int(match["step"]), was_replaced)
    return sorted(order, key=order.__getitem__)


def begin_saving(folder: Path) -> None:
    """Prepares a folder for a save, so that a kill cannot leave a mix that passes for whole.

    A whole checkpoint there is set aside. A partial one loses the marks of its last save.
    """
    if is_whole(folder):
        shutil.rmtree(_aside(folder), ignore_errors=True)
        folder.rename(_aside(folder))
    else:
        (folder / _STATE).unlink(missing_ok=True)
        (folder / _INCOMPLETE).unlink(missing_ok=True)


def finish_saving(folder: Path) -> None:
    """Deletes the checkpoint that was set aside, but keeps the files that others had added."""
    for entry in list(_aside(folder).glob("*")):
        if not _TRAINERS_OWN.fullmatch(entry.name) and not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(_aside(folder), ignore_errors=True)


def _aside(folder: Path) -> Path:
    return folder.with_name(_ASIDE + folder.name)
