"""The methods of `transformers.Trainer` that a distributed one overrides."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer import SCHEDULER_NAME

from shardir.api.distribute import checkpointer_of
from shardir.api.own_loop.generators import rank_0s_generators
from shardir.api.trainer.one_device import OneDevice, as_first_process
from shardir.interop import trees
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.world import World
from shardir.runtime.live.tensor import LiveTensor

FOLDER = "shardir"
"""Inside a trainer's checkpoint: the optimizer's state and the weights that it trains, sharded."""

_Trainer: Any = object
"""Stands for the trainer's own class."""


def _on_one_device(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_device.running(self):
            return getattr(super(DistributedTrainer, self), name)(*args, **kwargs)

    return method


class DistributedTrainer(_Trainer):
    """Comes before the trainer's own class in a class of both."""

    _one_device: OneDevice
    _world: World

    train, evaluate, predict, save_model = map(_on_one_device, ("train", "evaluate", "predict", "save_model"))
    get_train_dataloader = _on_one_device("get_train_dataloader")
    get_eval_dataloader = _on_one_device("get_eval_dataloader")
    get_test_dataloader = _on_one_device("get_test_dataloader")

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with as_first_process():  # so that the workers of all ranks make the same batches
            return super()._get_dataloader(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """A collator may draw random numbers, and a callback on rank 0 alone may have drawn some too."""
        with self._world.in_step("reading a batch"), rank_0s_generators(self._world, keep=True):
            return super().get_batch_samples(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._world.in_step("an evaluation step"), rank_0s_generators(self._world, keep=True):
            return _gathered(super().prediction_step(*args, **kwargs))

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Every rank takes part in gathering the weights."""
        folder = output_dir or self.args.output_dir
        if not hasattr(self.model, "save_pretrained"):
            state_dict = {
                name: _gathered(tensor).cpu() for name, tensor in (state_dict or self.model.state_dict()).items()
            }
            return self._on_rank_0(super()._save, folder, state_dict)
        self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=self.args.should_save)
        own, self.model.save_pretrained = self.model.save_pretrained, lambda *_, **__: None
        try:
            self._on_rank_0(super()._save, folder)  # the tokenizer and the arguments
        finally:
            self.model.save_pretrained = own

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._on_rank_0(lambda: None)  # no rank goes on to read it before it is whole

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        checkpointer, hooks = checkpointer_of(self.model, self.optimizer, trained_only=True)
        checkpointer.save(os.path.join(output_dir, FOLDER), None, False, hooks)
        self._on_rank_0(torch.save, self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        self._on_rank_0(super()._save_rng_state, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """A checkpoint of a run without shardir loads as it would there."""
        if checkpoint is None or not os.path.isdir(os.path.join(checkpoint, FOLDER)):
            return super()._load_optimizer_and_scheduler(checkpoint)
        checkpointer, hooks = checkpointer_of(self.model, self.optimizer, trained_only=True)
        checkpointer.load(os.path.join(checkpoint, FOLDER), False, True, hooks)
        self.lr_scheduler.load_state_dict(torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _on_rank_0(self, function: Callable[..., object], *arguments: object) -> None:
        """The other ranks wait, and raise if it does."""
        work = functools.partial(function, *arguments) if self.args.should_save else lambda: None
        with self._world.in_step("writing the trainer's files"):
            together(self._world.all_gather_object, work)


def _gathered(value: Any) -> Any:
    return trees.map_tensors(
        value, lambda _, tensor: tensor.full_tensor() if isinstance(tensor, LiveTensor) else tensor
    )
