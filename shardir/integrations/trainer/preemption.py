"""`enable_jit_checkpoint`: a trainer that gets SIGTERM saves and stops.

In transformers each process does so by its own timer, at any of four points of a step. But a
sharded save needs all ranks at one point, and only between two steps do the weights, the data and
the generators belong together. No option changes when it saves, so its callback is replaced.
"""

import signal
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardir.interop.private.patching import required


class Preemption(TrainerCallback):
    """Takes the place of transformers' callback and its handler, and only notes the signal.

    `DistributedTrainer` asks for it at the start of each step. The flag stays that of the stock
    callback, which may have got the signal already. Without `enable_jit_checkpoint` this is idle.
    """

    def __init__(self, trainer: Any) -> None:
        self._stock: Any = None
        if trainer.args.enable_jit_checkpoint:
            self._stock = trainer.pop_callback(JITCheckpointCallback)
        if self._stock is not None:
            self._manager = required(self._stock, "jit_manager")
            signal.signal(signal.SIGTERM, self._note_signal)
            trainer.add_callback(self)

    def is_requested(self) -> bool:
        """Returns whether this process has got the signal."""
        return self._stock is not None and required(self._manager, "is_checkpoint_requested")

    def clear(self) -> None:
        """Forgets the signal, so that a later `train()` goes on."""
        if self._stock is not None:
            self._manager.is_checkpoint_requested = False

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """Has the stock callback put back the handler that the process had before."""
        self._stock.on_train_end(*args, **kwargs)

    def _note_signal(self, *_: object) -> None:
        self._manager.is_checkpoint_requested = True
