"""Refusing a loop that trains only through submodules, under an option that needs a program."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardir.eager.optimizers.weak_hooks import hook_while_alive
from shardir.frontend.tracing.sources import position_here
from shardir.session.model_session import ModelSession
from shardir.support.errors import ShardirError


class UncompiledTraining:
    """Raises at an optimizer's step if the loop has called submodules, and never the model.

    Beside calls of the model, one of a submodule counts as the loop's own code. Without any, the
    options would silently have no effect.
    """

    def __init__(self, session: ModelSession, options: str) -> None:
        """`options` names those that need a program."""
        self.options = options
        self._session = session
        self._where: str | None = None
        if options:
            hook_while_alive(register_optimizer_step_post_hook, self._check)

    def note_call_of_part(self) -> None:
        """Remembers where the loop first calls a submodule for training."""
        if self.options and self._where is None and torch.is_grad_enabled():
            self._where = "{}:{}".format(*position_here())

    def _check(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._where is None or self._session.programs.compiles:
            return
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if any(id(parameter) in self._session.live.names for parameter in held):
            raise ShardirError(
                "the loop calls only submodules of the model, and those run op by op, where "
                f"{self.options} cannot be honoured. Leave out {self.options}, or move these calls "
                "into the model's forward",
                self._where,
            )
