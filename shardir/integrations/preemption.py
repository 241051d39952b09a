"""`enable_jit_checkpoint`: a trainer that gets SIGTERM saves and stops.

In transformers each process does so by its own timer, at any of four points of a step. But a sharded save needs all
ranks at one point, and only between two steps do the weights, the data and the generators belong together.
"""

import signal
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardir.interop.private.patching import required


class Preemption(TrainerCallback):
    """Takes the place of transformers' callback and its handler, and only notes the signal."""

    def __init__(self, trainer: Any) -> None:
        self.is_requested = False
        self._stock: Any = trainer.pop_callback(JITCheckpointCallback) if trainer.args.enable_jit_checkpoint else None
        if self._stock is not None:
            signal.signal(signal.SIGTERM, self._note)
            trainer.add_callback(self)

    def take_request(self) -> bool:
        """Returns whether this process has got the signal since the last call."""
        # transformers' own handler had any signal that came before this one was installed.
        manager = self._stock and required(self._stock, "jit_manager")
        if not self.is_requested and not (manager and required(manager, "is_checkpoint_requested")):
            return False
        self.is_requested = manager.is_checkpoint_requested = False
        return True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock.on_train_end(*args, **kwargs)  # which puts the first handler back

    def _note(self, *_: object) -> None:
        self.is_requested = True
