"""Makes a trainer on any rank behave as the only process, but leave logs and files to rank 0.

accelerate reads the number of processes from the launcher's environment, before shardir is called,
and has no public way to change it. So this file writes to its state.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, find_batch_size

from shardir.comm.world import World
from shardir.session.autograd.outputs import gathering_small_outputs

_UNKNOWN_REMAINDER = -1


class OneDevice:
    """Tells one trainer that it is the only process, and that its batch is the global one.

    accelerate's state is global, so the other processes are hidden only inside `running`.
    """

    def __init__(self, trainer: Any, world: World, data_ranks: int) -> None:
        self._data_ranks = data_ranks
        self._is_running = False
        rank = 0 if world.runs_all_ranks else world.ranks[0]
        self._indices = {
            "process_index": rank,
            "local_process_index": int(os.environ.get("LOCAL_RANK", rank)),
        }
        # Without a GPU, accelerate takes every process for the first unless it is given a back end.
        for state in _accelerates_states():
            state.update(self._indices)
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()

        self._accelerator = trainer.accelerator
        loaders = self._accelerator.dataloader_config
        self._stock_dispatches_streams = loaders.dispatch_batches is not False
        loaders.dispatch_batches = False  # every rank reads the data itself
        _override_accelerator(self._accelerator, world)

    @contextmanager
    def running(self, trainer: Any) -> Generator[None]:
        """Returns the block in which the trainer sees one process. Such blocks may be nested."""
        if self._is_running:
            yield
            return
        alone = {"distributed_type": DistributedType.NO, "num_processes": 1, **self._indices}
        with ExitStack() as stack:
            for state in _accelerates_states():
                stack.enter_context(_changed(state, alone))
            stack.enter_context(_changed(vars(trainer.args), self._batch_sizes(trainer.args)))
            # The trainer copied this from its arguments when it was built.
            copied = {"_train_batch_size": trainer.args.train_batch_size}
            stack.enter_context(_changed(vars(trainer), copied))
            stack.enter_context(gathering_small_outputs())
            stack.enter_context(_changed(vars(self), {"_is_running": True}))
            yield

    def note_evaluated(self, batch: Any) -> None:
        """Makes a stream's short last batch count by its rows in the mean of the loss.

        On one device accelerate's dispatching loader notes their number, as `remainder`. The loader
        that every rank reads for itself does not, since a stream has no length.
        """
        loader = self._accelerator.gradient_state.active_dataloader
        if loader is None or not self._stock_dispatches_streams:
            return
        if loader.end_of_dataloader and loader.remainder == _UNKNOWN_REMAINDER:
            with suppress(TypeError):  # a batch without tensors has no size
                loader.remainder = find_batch_size(batch)

    def _batch_sizes(self, args: Any) -> dict[str, int]:
        """Returns the training arguments that give one device the global batch."""
        rows = args.per_device_train_batch_size * self._data_ranks
        sizes = {
            "per_device_train_batch_size": rows,
            "per_device_eval_batch_size": args.per_device_eval_batch_size * self._data_ranks,
            "_n_gpu": min(args.n_gpu, 1),  # with more, the trainer would use DataParallel
        }
        if getattr(args, "steps_per_generation", None):
            sizes["generation_batch_size"] = rows * args.steps_per_generation
        return sizes


@contextmanager
def as_first_process() -> Generator[None]:
    """Returns a block in which `args.process_index` is 0 on every rank."""
    with _changed(vars(PartialState()), {"process_index": 0}):
        yield


def _override_accelerator(accelerator: Any, world: World) -> None:
    """Gives one accelerator a subclass of its own, since `process_index` has no setter."""

    def wait_for_everyone(_: Any) -> None:
        # With one process it would not wait. But a trainer may need a file that rank 0 writes, as
        # DPO's does for the reference's cached log-probabilities.
        with world.in_step("wait_for_everyone", dict):
            pass

    # TRL finds its own rows of a gathered batch by this index, and they are all of them.
    overrides = {"process_index": 0, "wait_for_everyone": wait_for_everyone}
    stock = type(accelerator)
    accelerator.__class__ = type(stock.__name__, (stock,), overrides)


def _accelerates_states() -> list[dict[str, Any]]:
    """Returns the attributes that all instances of each of accelerate's two states share."""
    return [vars(PartialState()), vars(AcceleratorState())]


@contextmanager
def _changed(attributes: dict[str, Any], values: Mapping[str, Any]) -> Generator[None]:
    before = {name: attributes[name] for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(before)
