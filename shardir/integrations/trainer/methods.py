"""The methods of `transformers.Trainer` that a distributed one overrides, apart from those for its checkpoints."""

from collections.abc import Callable
from typing import Any

from shardir.integrations.preemption import Preemption
from shardir.integrations.trainer.checkpoints import Checkpoints
from shardir.integrations.trainer.one_device import OneDevice, as_first_process
from shardir.integrations.trainer.steps import Steps
from shardir.interop.private.patching import replacing
from shardir.session.autograd.outputs import gathered

OVERRIDDEN = (
    *(
        "get_batch_samples",
        "_get_dataloader",
        "_get_output_dir",
        "_run_epoch",
        "_clip_grad_norm",
        "_get_grad_norm",
    ),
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
    _steps: Steps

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
            kwargs["resume_from_checkpoint"] = self.whole_checkpoint(
                kwargs["resume_from_checkpoint"]
            )
        with self._one_device.running(self):
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if not self._steps.begin(self, self._preemption.is_requested):
            return super().get_batch_samples(*args, **kwargs)
        self._save_and_stop()
        return [], None

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._one_device.note_evaluated(inputs)
        self._steps.begin_evaluating()
        return gathered(super().prediction_step(model, inputs, *args, **kwargs))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        with replacing(self.optimizer, "step", self._steps.as_update(self.optimizer.step)):
            return super()._run_epoch(*args, **kwargs)

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.updating():
            return super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.updating():
            return super()._get_grad_norm(*args, **kwargs)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with as_first_process():  # so that the workers of all ranks make the same batches
            return super()._get_dataloader(*args, **kwargs)

    def _save_and_stop(self) -> None:
        if self.saved_step != self.state.global_step:
            self._save_checkpoint(self.model, None)
        self._preemption.clear()
        self.control.should_training_stop = True
