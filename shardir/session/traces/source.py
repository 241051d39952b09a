"""The model behind a step, which is traced again whenever no earlier trace holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module import states_of
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.switches import torch_switches
from shardir.frontend.traced_step import TracedStep, trace_step
from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.trace import Loss, roots_of
from shardir.frontend.tracing.variables import Variables
from shardir.frontend.training.optimizers import fits_in_program
from shardir.interop.autocast import AutocastState
from shardir.options.definitions import Options
from shardir.runtime.hyperparameters import structure_of
from shardir.runtime.progress import Progress


class Mode(NamedTuple):
    """Which call is made: `step(batch)`, `step.evaluate(batch, fn)`, or one of a distributed model."""

    evaluate: bool = False
    fn: Loss | None = None
    call: CallRequest | None = None
    pad: Mapping[Any, float] | None = None
    """What local batches of different lengths are padded with."""


class SourceModel:
    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        optimizers: list[torch.optim.Optimizer],
        loss: Loss | None,
        device: torch.device,
    ) -> None:
        self.model, self.optimizers, self.device = model, optimizers, device
        self.options, self._loss = options, loss

    @property
    def in_program(self) -> torch.optim.Optimizer | None:
        """The optimizer whose update is part of the programs. Without one, they return the gradients."""
        return self.optimizers[0] if fits_in_program(self.optimizers) else None

    def roots(self, mode: Mode) -> dict[str, Any]:
        return roots_of(self.model, mode.fn if mode.evaluate else self._loss)

    def settings(self, mode: Mode) -> object:
        """What a trace depends on that cannot be reached from the roots."""
        autocast = AutocastState.current("cpu"), AutocastState.current(self.device.type)
        groups = (
            []
            if mode.evaluate
            else [group for optimizer in self.optimizers for group in optimizer.param_groups]
        )
        update = (
            [list(map(id, group["params"])) for group in groups],
            groups and structure_of(self.in_program),
        )
        return (
            mode.evaluate,
            mode.call,
            torch.get_default_dtype(),
            autocast,
            update,
            torch_switches(),
        )

    def trace(
        self, batch: Any, mode: Mode, on_scope: Callable[[Scope], None], variables: Variables
    ) -> TracedStep:
        if mode.evaluate:
            request = self.options.for_evaluation(), None, mode.fn
        else:
            request = self.options, self.in_program or self.optimizers, self._loss
        trace = partial(
            trace_step,
            eval_mode=mode.evaluate,
            follows_outside=True,
            on_scope=on_scope,
            variables=variables,
        )
        with Progress("tracing the model"):
            return trace(self.model, batch, *request, device=self.device)


def weights_of(model: torch.nn.Module, module: ModuleOp) -> dict[str, torch.Tensor]:
    """The model's own tensors for a program's parameters and buffers. `state_dict` would give copies, after hooks."""
    states = [
        state for state in states_of(module).values() if state.role in ("parameter", "buffer")
    ]
    names = {name for state in states for name in (state.symbol, *state.aliases)}
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {name: tensor for name, tensor in named if name in names}
