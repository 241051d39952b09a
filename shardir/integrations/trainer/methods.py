"""The methods of `transformers.Trainer` that a distributed one overrides, checkpoints apart.

Callbacks are the trainer's public hooks, and they do not serve here. None runs before a batch is
read, or before the gradients are clipped. Nor can a pair of them hold a `with` block open, since
the second is not called after an exception.
"""

from collections.abc import Callable
from typing import Any

from shardir.integrations.trainer.checkpoints import Checkpoints
from shardir.integrations.trainer.one_device import OneDevice, as_first_process
from shardir.integrations.trainer.preemption import Preemption
from shardir.integrations.trainer.steps import StepMeetings
from shardir.interop.private.patching import replacing
from shardir.session.autograd.outputs import gathered

OVERRIDDEN = (
    "get_batch_samples",
    "_run_epoch",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_get_output_dir",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_load_from_checkpoint",
    "_load_best_model",
    "_load_optimizer_and_scheduler",
)
"""The inner methods of the trainer that `DistributedTrainer` replaces or calls."""


def _on_one_device(name: str) -> Callable[..., Any]:
    """Returns an override that runs the trainer's method `name` as the only process."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_device.running(self):
            return getattr(super(DistributedTrainer, self), name)(*args, **kwargs)

    return method


def _with_rank_0s_loader(name: str) -> Callable[..., Any]:
    """Returns an override by which the method `name` makes the same loader on every rank.

    Trainers give the process's index to samplers, and seed a loader's workers with it.
    """

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._one_device.running(self), as_first_process():
            return getattr(super(DistributedTrainer, self), name)(*args, **kwargs)

    return method


class DistributedTrainer(Checkpoints):
    """The mixin that `distribute_trainer` puts before a trainer's own class.

    The trainer already exists by then, so that function sets the attributes, and no `__init__`.
    """

    _one_device: OneDevice
    _preemption: Preemption
    _steps: StepMeetings

    evaluate = _on_one_device("evaluate")
    predict = _on_one_device("predict")
    save_model = _on_one_device("save_model")
    get_train_dataloader = _with_rank_0s_loader("get_train_dataloader")
    get_eval_dataloader = _with_rank_0s_loader("get_eval_dataloader")
    get_test_dataloader = _with_rank_0s_loader("get_test_dataloader")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Trains as the only process, and resumes only from a whole checkpoint."""
        if args:  # the first one is `resume_from_checkpoint`
            args = (self.whole_checkpoint(args[0]), *args[1:])
        if "resume_from_checkpoint" in kwargs:
            requested = kwargs["resume_from_checkpoint"]
            kwargs["resume_from_checkpoint"] = self.whole_checkpoint(requested)
        with self._one_device.running(self):
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Begins a step. Returns its batches, or none if any rank has been pre-empted."""
        is_preempted = self._steps.begin(self, self._preemption.is_requested)
        if is_preempted:
            self._save_and_stop()
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluates one batch, and returns ordinary tensors for the metrics."""
        self._one_device.note_evaluated(inputs)
        self._steps.begin_evaluating()
        return gathered(super().prediction_step(model, inputs, *args, **kwargs))

    # These three only spare the ranks their meetings: see `StepMeetings.updating`.

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        # The optimizer's own hooks cannot hold a block open either.
        update = self._steps.as_update(self.optimizer.step)
        with replacing(self.optimizer, "step", update):
            return super()._run_epoch(*args, **kwargs)

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.updating():
            return super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        with self._steps.updating():
            return super()._get_grad_norm(*args, **kwargs)

    def _save_and_stop(self) -> None:
        if self.saved_step != self.state.global_step:
            self._save_checkpoint(self.model, None)
        self._preemption.clear()
        self.control.should_training_stop = True
