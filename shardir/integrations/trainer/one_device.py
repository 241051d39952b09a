"""Making a trainer on any rank behave as the only process, except that it leaves logs and files to rank 0."""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, find_batch_size

from shardir.comm.world import World
from shardir.session.autograd.outputs import gathering_small_outputs


class OneDevice:
    """accelerate's state is global, so it is changed only while a method of the trainer runs."""

    def __init__(self, trainer: Any, world: World, data_ranks: int) -> None:
        self._data_ranks = data_ranks
        self._is_on = False
        rank = 0 if world.simulated else world.ranks[0]
        # Without a GPU, accelerate takes every process for the first unless it is told of a back end.
        self._place = {
            "process_index": rank,
            "local_process_index": int(os.environ.get("LOCAL_RANK", rank)),
        }
        for state in _states():
            state.update(self._place)
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        accelerator = self._accelerator = trainer.accelerator
        self._dispatches_streams = accelerator.dataloader_config.dispatch_batches is not False
        accelerator.dataloader_config.dispatch_batches = False  # every rank reads the data itself
        # TRL finds its own rows of a gathered batch by the accelerator's index, and they are all of them.
        overrides = {"process_index": 0, "wait_for_everyone": lambda _: _meet(world)}
        accelerator.__class__ = type(type(accelerator).__name__, (type(accelerator),), overrides)

    @contextmanager
    def running(self, trainer: Any) -> Generator[None]:
        with ExitStack() as stack:
            if not self._is_on:
                alone = {"distributed_type": DistributedType.NO, "num_processes": 1, **self._place}
                for state in _states():
                    stack.enter_context(_changed(state, alone))
                stack.enter_context(_changed(vars(trainer.args), self._batch_sizes(trainer.args)))
                stack.enter_context(
                    _changed(vars(trainer), {"_train_batch_size": trainer.args.train_batch_size})
                )
                stack.enter_context(gathering_small_outputs())
                stack.enter_context(_changed(vars(self), {"_is_on": True}))
            yield

    def note_evaluated(self, batch: Any) -> None:
        """Lets a stream's short last batch count by its rows, as the loader does that accelerate gives one device."""
        loader = self._accelerator.gradient_state.active_dataloader
        if (
            self._dispatches_streams
            and loader is not None
            and loader.end_of_dataloader
            and loader.remainder == -1
        ):
            with suppress(TypeError):  # a batch without tensors has no size
                loader.remainder = find_batch_size(batch)

    def _batch_sizes(self, args: Any) -> dict[str, int]:
        rows = args.per_device_train_batch_size * self._data_ranks
        sizes = {
            "per_device_train_batch_size": rows,
            "per_device_eval_batch_size": args.per_device_eval_batch_size * self._data_ranks,
            "_n_gpu": min(args.n_gpu, 1),
        }
        if getattr(args, "steps_per_generation", None):
            sizes["generation_batch_size"] = rows * args.steps_per_generation
        return sizes


@contextmanager
def as_first_process() -> Generator[None]:
    """For code that seeds something by the process's index."""
    with _changed(_states()[0], {"process_index": 0}):
        yield


def _meet(world: World) -> None:
    """A trainer waits for a file that rank 0 writes, as DPO's does for the reference's cached log-probabilities."""
    with world.in_step("wait_for_everyone", dict):
        pass


def _states() -> list[dict[str, Any]]:
    return [vars(PartialState()), vars(AcceleratorState())]


@contextmanager
def _changed(attributes: dict[str, Any], values: Mapping[str, Any]) -> Generator[None]:
    before = {name: attributes[name] for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(before)
