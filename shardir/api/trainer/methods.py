"""The methods of `transformers.Trainer` that a distributed one overrides, apart from those for its checkpoints."""

from collections.abc import Callable
from typing import Any

from shardir.api.own_loop.generators import rank_0s_generators
from shardir.api.trainer.checkpoints import Checkpoints
from shardir.api.trainer.one_device import OneDevice, as_first_process
from shardir.api.trainer.outputs import gathered
from shardir.integrations.preemption import Preemption

OVERRIDDEN = (
    *("get_batch_samples", "_get_dataloader", "_get_output_dir"),
    *("_save", "_save_checkpoint", "_save_optimizer_and_scheduler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler"),
)
"""The inner methods of the trainer that `DistributedTrainer` replaces or calls."""


def _on_one_device(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_device.running(self):
            return getattr(super(DistributedTrainer, self), name)(*args, **kwargs)

    return method


class DistributedTrainer(Checkpoints):
    """Comes before the trainer's own class in a class of both."""

    _one_device: OneDevice
    _preemption: Preemption

    evaluate = _on_one_device("evaluate")
    predict = _on_one_device("predict")
    save_model = _on_one_device("save_model")
    get_train_dataloader = _on_one_device("get_train_dataloader")
    get_eval_dataloader = _on_one_device("get_eval_dataloader")
    get_test_dataloader = _on_one_device("get_test_dataloader")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (self.whole_checkpoint(args[0]), *args[1:])
        if "resume_from_checkpoint" in kwargs:
            kwargs["resume_from_checkpoint"] = self.whole_checkpoint(kwargs["resume_from_checkpoint"])
        with self._one_device.running(self):
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Begins a step. A collator may draw random numbers, and a callback on rank 0 alone may have drawn some too."""
        with self._world.in_step("reading a batch", numbered=True), rank_0s_generators(self._world, keep=True):
            if not any(self._world.all_gather_object(self._preemption.take_request())):
                return super().get_batch_samples(*args, **kwargs)
        self._save_and_stop()
        return [], None

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._one_device.note_evaluated(inputs)
        with self._world.in_step("an evaluation step"), rank_0s_generators(self._world, keep=True):
            return gathered(super().prediction_step(model, inputs, *args, **kwargs))

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with as_first_process():  # so that the workers of all ranks make the same batches
            return super()._get_dataloader(*args, **kwargs)

    def _save_and_stop(self) -> None:
        if self.saved_step != self.state.global_step:
            self._save_checkpoint(self.model, None)
        self.control.should_training_stop = True
