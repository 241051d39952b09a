"""The methods by which a distributed trainer saves and resumes.

They override private methods, since transformers has no public hook that takes part in a save or a
load. `on_save` runs only after rank 0 has written its own shards as if they were the whole state.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from shardir.checkpoint import safetensors
from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.frontend.training.optimizers import optimizers_in
from shardir.integrations.trainer import checkpoint_folders as folders
from shardir.integrations.trainer import optimizer_file
from shardir.interop.private.patching import replacing
from shardir.session.autograd.outputs import gathered
from shardir.session.own_loop.distribution import checkpointer_of
from shardir.support.errors import ShardirError, ShardirWarning

_Trainer: Any = object
"""Stands for the trainer's own class, so that a type checker allows its attributes."""


class Checkpoints(_Trainer):
    """The part of `DistributedTrainer` that handles files. Every rank calls each method."""

    _world: World
    saved_step: int | None = None
    """The step of the checkpoint that this run last wrote, or resumed from."""

    def whole_checkpoint(self, resume: Any) -> Any:
        """Returns a `resume_from_checkpoint` that avoids any folder whose save was cut short.

        `True` becomes the last whole folder. Raises for the path of a partial one.
        """
        if resume is True:
            last = self._on_rank_0(_last_whole, Path(self.args.output_dir))
            return last or True  # with no checkpoint at all, the trainer's own error follows
        if isinstance(resume, str | Path):
            self._on_rank_0(_require_whole, Path(resume))
        return resume

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Writes the whole weights, the tokenizer and the arguments."""
        folder = output_dir or self.args.output_dir
        if not hasattr(self.model, "save_pretrained"):
            sharded = state_dict or self.model.state_dict()
            whole = {name: gathered(tensor).cpu() for name, tensor in sharded.items()}
            return self._on_rank_0(super()._save, folder, whole)
        self.model.save_pretrained(
            folder, state_dict=state_dict, is_main_process=self.args.should_save
        )
        # The stock method writes the other files. It has no switch to leave the weights out.
        with replacing(self.model, "save_pretrained", lambda *_, **__: None):
            self._on_rank_0(super()._save, folder)

    def _save_checkpoint(
        self, model: torch.nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Writes this step's checkpoint, and keeps an older one of that step until it is whole."""
        run = self._get_output_dir(trial=trial)
        folder = Path(run, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        self._on_rank_0(folders.begin_saving, folder)
        super()._save_checkpoint(model, trial, *args, **kwargs)
        self._on_rank_0(folders.finish_saving, folder)
        self.saved_step = self.state.global_step

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Has each rank write its shards of the optimizer, with a stub for `optimizer.pt`."""
        folder = Path(output_dir)
        checkpointer, hooks = checkpointer_of(self.model, self.optimizer, trained_only=True)
        outline = optimizer_file.outline_of(optimizers_in(self.optimizer)[0], self.model)
        checkpointer.save(folder / folders.SHARDED, outline, False, hooks)
        self._on_rank_0(optimizer_file.write_stub, folder)
        self._on_rank_0(torch.save, self.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)

    def _save_rng_state(self, output_dir: str) -> None:
        # Each rank takes itself for the only process, so all would write the same file.
        self._on_rank_0(super()._save_rng_state, output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        stock = super()._load_from_checkpoint
        if not self._loaded_in_slices(stock, resume_from_checkpoint):
            stock(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        stock = super()._load_best_model
        if not self._loaded_in_slices(stock, self.state.best_model_checkpoint):
            stock()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Loads the sharded state, unless the checkpoint has a real `optimizer.pt`."""
        self.saved_step = None if checkpoint is None else self.state.global_step
        if checkpoint is None or optimizer_file.has_whole_state(Path(checkpoint)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        if not Path(checkpoint, folders.SHARDED).is_dir():
            return self._report_missing_optimizer(checkpoint)
        checkpointer, hooks = checkpointer_of(self.model, self.optimizer, trained_only=True)
        checkpointer.load(Path(checkpoint, folders.SHARDED), False, True, hooks)
        schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
        self.lr_scheduler.load_state_dict(schedule)

    def _loaded_in_slices(self, stock: Any, checkpoint: str) -> bool:
        """Has each rank read its own slices of the weights, and returns whether it did.

        The trainer's own method, `stock`, would read them all on every rank. It stays in charge of
        an adapter, which is small, and of whatever a subclass has its own code for.
        """
        weight_files = (safetensors.FILE, safetensors.INDEX)
        has_weights = any(Path(checkpoint, name).is_file() for name in weight_files)
        if not has_weights:
            return False
        is_overridden = stock.__func__ is not getattr(Trainer, stock.__name__, None)
        if is_overridden:
            return False
        checkpointer, hooks = checkpointer_of(self.model, None)
        checkpointer.load(checkpoint, weights_only=True, strict=False, hooks=hooks)
        return True

    def _report_missing_optimizer(self, checkpoint: str) -> None:
        """Raises, or only warns if the user has asked for checkpoints without optimizer state."""
        problem = (
            f"{checkpoint} has no optimizer state, so the optimizer and the schedule would start "
            "again"
        )
        if not self.args.save_only_model:
            raise ShardirError(
                f"{problem}; set save_only_model=True to accept that, or start a new run from its "
                "model"
            )
        warnings.warn(f"{problem}, as save_only_model=True implies", ShardirWarning, stacklevel=2)

    def _on_rank_0(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls `function` on rank 0. Every rank waits, and gets its result or its error."""
        work = functools.partial(function, *arguments) if 0 in self._world.ranks else lambda: None
        with self._world.in_step("the trainer's files"):
            return gather(self._world.all_gather_object, work)[0]


def _last_whole(run: Path) -> str | None:
    """Returns the path of a run's last whole checkpoint, or None if it has never saved."""
    found = folders.checkpoints_in(run)
    whole = next(filter(folders.is_whole, found), None)
    if found and not whole:
        raise ShardirError(
            f"no save to {run} came to its end, so nothing can be resumed; "
            f"delete {found[0]}, or start anew"
        )
    return str(whole) if whole else None


def _require_whole(checkpoint: Path) -> None:
    if checkpoint.is_dir() and not folders.is_whole(checkpoint):
        raise ShardirError(
            f"{checkpoint} is no whole checkpoint, as happens when a run is killed while it "
            "saves; resume_from_checkpoint=True picks the last whole one"
        )
