"""The way in to saving and loading: what is kept beside the tensors, and what waits for what."""

import logging
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from shardir.backend.random_streams import RandomStreams
from shardir.checkpoint.export import Export
from shardir.checkpoint.formats import WeightFormat
from shardir.checkpoint.hooks import CheckpointHooks, Record
from shardir.checkpoint.load import Load
from shardir.checkpoint.save import Save
from shardir.comm.world import World
from shardir.interop import trees
from shardir.runtime.hyperparameters import Hyperparameters
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.shards import ShardedTensor
from shardir.support.errors import ShardirError

logger = logging.getLogger("shardir")

_savers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class Checkpointer:
    """Saves, loads and exports one sharded state, together with the other ranks.

    Each operation first waits for a save that is still running in the background. With `exact`, the
    model draws from torch's own generator, so a load restores that too.
    """

    def __init__(
        self,
        state: ShardedState,
        world: World,
        hyperparameters: Hyperparameters,
        streams: Sequence[RandomStreams],
        exact: bool,
        weight_format: WeightFormat | None,
    ) -> None:
        self._state = state
        self._world = world
        self.hyperparameters = hyperparameters
        self._streams = streams
        self._exact = exact
        self.weight_format = weight_format or WeightFormat()
        self._saver: threading.Thread | None = None
        # The world itself may never be collected, since the model's live tensors keep it.
        weakref.finalize(self, world.close)

    def save(
        self, path: object, extras: Any, background: bool, hooks: CheckpointHooks
    ) -> Future[None]:
        """Writes a checkpoint. Without `background`, the future is done already."""

        def details() -> dict[str, object]:
            return {"background=": bool(background), **hooks.details()}

        with self._world.in_step("save", details, saves=True):
            self._wait()
            folder = _as_path(path)
            record = self._record(trees.map_tensors(extras, _whole))
            # Another thread's exchanges would interleave with training's, differently on each rank.
            exchange = self._world.side_channel() if background else self._world.all_gather_object
            save = Save(
                hooks.before_save(self._state, record),
                self._world,
                exchange,
                folder,
                record,
                snapshot=background,
            )
            if not background:
                save.run()
                done: Future[None] = Future()
                done.set_result(None)
                return done
        return self._run_in_background(save)

    def _run_in_background(self, save: Save) -> Future[None]:
        # Python joins an executor's threads on exit, so a last save still ends.
        executor = ThreadPoolExecutor(1, "shardir-save")
        self._saver = executor.submit(threading.current_thread).result()
        _savers.add(self._saver)
        pending = executor.submit(save.run)
        pending.add_done_callback(_log_failure)
        executor.shutdown(wait=False)
        return pending

    def load(self, path: object, weights_only: bool, strict: bool, hooks: CheckpointHooks) -> Any:
        """Loads a checkpoint or safetensors. Returns the extras, or None if only weights came."""
        options = {"weights_only": bool(weights_only), "strict": bool(strict)}
        with self._world.in_step("load", lambda: options, restores=True) as block:
            self._wait()
            load = Load(self._state, _as_path(path), self.weight_format, hooks, **options)
            record = load.run(self._world.all_gather_object, self._vet)
            block.restores = record is not None  # weights alone do not mend a damaged state
            hooks.after_load(record)
            return None if record is None else self._restore(record)

    def save_pretrained(
        self,
        path: object,
        dtype: torch.dtype | None,
        max_shard_size: int | str,
        hooks: CheckpointHooks,
    ) -> None:
        """Writes the weights as safetensors."""
        options = {"dtype=": dtype, "max_shard_size=": max_shard_size}
        with self._world.in_step("save_pretrained", lambda: options | hooks.details(), saves=True):
            self._wait()
            folder = _as_path(path)
            files = self.weight_format
            if not files.write_by_library(folder, self._world, dtype, max_shard_size):
                Export(self._state, self._world, folder, files).run(dtype, max_shard_size)

    def close(self) -> None:
        """Waits until a background save has ended and its thread is gone.

        It involves no other rank, and may be called again.
        """
        self._wait()

    def _restore(self, record: Record) -> Any:
        """Takes in all that a checkpoint holds beside its tensors, and returns its extras."""
        self.hyperparameters.restore(record["hyperparameters"])
        for streams in self._streams:
            streams.restore(record["seed"], record["step"])
        if self._exact:
            torch.set_rng_state(record["generator"])
        return record["extras"]

    def _record(self, extras: Any) -> Record:
        """Returns all that a checkpoint holds beside its tensors."""
        for streams in self._streams:  # this run must go on as one that loads the checkpoint will
            streams.is_provisional = False
        return {
            "hyperparameters": self.hyperparameters.saved(),
            "seed": self._streams[0].seed,
            "step": self._streams[0].step,
            "generator": torch.get_rng_state(),
            "extras": extras,
        }

    def _vet(self, record: Record) -> None:
        """Raises if a record does not fit this optimizer. Nothing has been loaded yet."""
        self.hyperparameters.vet(record["hyperparameters"])

    def _wait(self) -> None:
        """Waits for the save in the background, if there is one."""
        # The saver's own thread gets here from a future's callback, or when it happens to collect a
        # discarded step.
        if self._saver is not None and self._saver is not threading.current_thread():
            self._saver.join()
            self._saver = None


def wait_for_saves() -> None:
    """Waits for all the saves that run in the background."""
    for saver in list(_savers):
        saver.join()


def _whole(_: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
    """Gathers a live tensor among the extras, which rank 0 could not do alone. Collective."""
    return tensor.full_tensor().cpu() if isinstance(tensor, ShardedTensor) else tensor


def _as_path(path: object) -> Path:
    """Returns an absolute path, since a background save may outlast a change of directory."""
    text = os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise ShardirError(f"expected the path of a folder, but got {path!r}")
    return Path(text).absolute()


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        logger.error("shardir: a save in the background failed: %s", error)
