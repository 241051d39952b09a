"""The `checkpoint-N` folders of a Hugging Face trainer, any of which a kill may have left half written."""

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
_NAME = re.compile(rf"({_ASIDE})?checkpoint-(\d+)")
_TRAINERS_OWN = re.compile(
    rf"{SHARDED}|(adapter_)?model.*\.safetensors.*|(optimizer|scheduler|scaler)\.pt|rng_state.*"
)


def is_whole(folder: Path) -> bool:
    """Whether the save that last wrote to a checkpoint's folder came to its end."""
    try:
        json.loads((folder / _STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return not (folder / _INCOMPLETE).exists()


def checkpoints_in(run: Path) -> list[Path]:
    """Returns a run's checkpoints, whole or not, the latest first."""
    found = [(match, folder) for folder in run.glob("*") if (match := _NAME.fullmatch(folder.name))]
    found.sort(key=lambda item: (-int(item[0][2]), bool(item[0][1])))
    return [folder for _, folder in found if folder.is_dir()]


def begin_saving(folder: Path) -> None:
    """Sets a whole checkpoint of the same step aside, so that a kill cannot leave only a mix of the two."""
    if is_whole(folder):
        shutil.rmtree(_aside(folder), ignore_errors=True)
        folder.rename(_aside(folder))
    else:
        (folder / _STATE).unlink(missing_ok=True)
        (folder / _INCOMPLETE).unlink(missing_ok=True)


def finish_saving(folder: Path) -> None:
    """Deletes the checkpoint that was set aside, but keeps the files that others had put into it."""
    for entry in list(_aside(folder).glob("*")):
        if not _TRAINERS_OWN.fullmatch(entry.name) and not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    shutil.rmtree(_aside(folder), ignore_errors=True)


def _aside(folder: Path) -> Path:
    return folder.with_name(_ASIDE + folder.name)
