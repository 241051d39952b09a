"""`optimizer.pt` in a trainer's checkpoint, for a trainer that runs without shardir.

Where that file is missing, transformers starts a new optimizer and says nothing. Writing it would
gather all the state on one rank at every save. So a save leaves a stub that raises when it is
loaded, and `unshard` makes the real file.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from shardir.checkpoint import moments
from shardir.checkpoint.chunks import Stored, read_whole
from shardir.checkpoint.files import Folder, named_errors, publish
from shardir.checkpoint.hooks import Record
from shardir.checkpoint.reader import CheckpointReader
from shardir.frontend.training.optimizers import is_fusable
from shardir.integrations.trainer.checkpoint_folders import SHARDED
from shardir.interop import trees
from shardir.support.errors import ShardirError

FILE = "optimizer.pt"

_ADVICE = (
    "shardir wrote this checkpoint, and its optimizer state is sharded. Resume with "
    "shardir.distribute_trainer, or convert it first: "
    "python -m shardir.tools.unshard CHECKPOINT_FOLDER"
)
_MOST_STUB_BYTES = 1 << 13


class _Stub:
    """An object whose unpickling raises an error that quotes `_ADVICE`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A load with `weights_only` calls very few things. This is one, and quotes a bad argument.
        return torch.device, (_ADVICE,)


def write_stub(checkpoint: Path) -> None:
    """Writes the `optimizer.pt` whose load tells the user how to get the real one."""
    torch.save(_Stub(), checkpoint / FILE)


def has_whole_state(checkpoint: Path) -> bool:
    """Returns whether a checkpoint has a real `optimizer.pt`."""
    path = checkpoint / FILE
    if not path.is_file():
        return False
    return path.stat().st_size > _MOST_STUB_BYTES or _ADVICE.encode() not in path.read_bytes()


def outline_of(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, Any] | None:
    """Returns the optimizer's `state_dict()`, with each tensor replaced by its sharded name.

    For example, `{"state": {0: {"exp_avg": "lm_head.weight.exp_avg"}}, "param_groups": [...]}`.
    Only SGD, Adam and AdamW need it. A checkpoint has any other optimizer's `state_dict()` anyway.
    """
    if not is_fusable(optimizer):
        return None
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state_dict = optimizer.state_dict()
    state = {}
    for index, slots in state_dict["state"].items():
        name = names.get(id(parameters[index]))
        state[index] = {slot: f"{name}.{slot}" for slot in slots}
    groups = [
        {key: value for key, value in group.items() if _is_plain(value)}
        for group in state_dict["param_groups"]
    ]
    return {"state": state, "param_groups": groups}


def unshard(checkpoint: Path) -> None:
    """Writes a checkpoint's real `optimizer.pt`. It holds all the optimizer's state in memory."""
    if not (checkpoint / SHARDED).is_dir():
        raise ShardirError(
            f"{checkpoint} has no folder {SHARDED!r}; give a checkpoint-N folder of a "
            "distributed trainer"
        )
    with closing(Folder(checkpoint / SHARDED)) as folder:
        reader = CheckpointReader(folder)
        state_dict = _state_dict(reader.record() or {}, reader.tensors())
    temporary = checkpoint / f"{FILE}.partial"
    with named_errors("write", temporary):
        torch.save(state_dict, temporary)
    publish(temporary, checkpoint / FILE)


def _state_dict(record: Record, tensors: Mapping[str, Stored]) -> Any:
    """Returns the optimizer's `state_dict()`, from the saved one or from its outline."""
    if record.get("optimizers"):
        (saved,) = record["optimizers"]
        values = (_read(tensors, name) for name in saved["tensors"])
        return moments.put_together(trees.unflatten(saved["tree"], values))
    outline = record.get("extras")
    if not outline:
        raise ShardirError(
            "this checkpoint does not say in which order the optimizer holds the parameters; "
            "resume it with shardir, and convert the next checkpoint"
        )
    state = {
        index: {slot: _read(tensors, name) for slot, name in slots.items()}
        for index, slots in outline["state"].items()
    }
    return outline | {"state": state}


def _read(tensors: Mapping[str, Stored], name: str) -> torch.Tensor:
    if name not in tensors:
        raise ShardirError(f"the checkpoint lacks the optimizer's {name!r}")
    for chunk in tensors[name].chunks:
        chunk.verify()
    return read_whole(tensors[name])


def _is_plain(value: object) -> bool:
    """Returns whether a checkpoint can hold `value`. Its load never runs an object's code."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)
