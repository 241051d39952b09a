"""The model behind a step, which is traced again whenever no earlier trace holds."""

from functools import partial
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import states_of
from shardir.frontend.traced_step import TracedStep, trace_step
from shardir.frontend.tracing.trace import Loss, roots_of
from shardir.frontend.tracing.variables import Variables
from shardir.options import Options
from shardir.runtime.hyperparameters import structure_of
from shardir.runtime.progress import Progress


class Mode(NamedTuple):
    """Which call is made: `step(batch)`, or `step.evaluate(batch, fn)`."""

    evaluate: bool = False
    fn: Loss | None = None


class SourceModel:
    def __init__(
        self, model: torch.nn.Module, options: Options, optimizer: torch.optim.Optimizer | None, loss: Loss | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.options, self._loss = options, loss

    def roots(self, mode: Mode) -> dict[str, Any]:
        return roots_of(self.model, mode.fn if mode.evaluate else self._loss)

    def settings(self, mode: Mode) -> object:
        """What a trace depends on that cannot be reached from the roots."""
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        optimizer = None if mode.evaluate else self.optimizer
        members = [list(map(id, group["params"])) for group in optimizer.param_groups] if optimizer else None
        return mode.evaluate, torch.get_default_dtype(), autocast, members, structure_of(optimizer)

    def trace(self, batch: Any, mode: Mode, names: frozenset[str], variables: Variables) -> TracedStep:
        if mode.evaluate:
            request = self.options.for_evaluation(), None, mode.fn
        else:
            request = self.options, self.optimizer, self._loss
        trace = partial(trace_step, eval_mode=mode.evaluate, follows_outside=True, names=names, variables=variables)
        with Progress("tracing the model"):
            return trace(self.model, batch, *request)


def weights_of(model: torch.nn.Module, module: ModuleOp) -> dict[str, torch.Tensor]:
    """The model's own tensors for a program's parameters and buffers. `state_dict` would give copies, after hooks."""
    states = [state for state in states_of(module).values() if state.role in ("parameter", "buffer")]
    names = {name for state in states for name in (state.symbol, *state.aliases)}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if name in names}
