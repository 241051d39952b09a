"""The model behind a step, which is traced again whenever no earlier trace holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.blocks.repetition import twins_of
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.module import states_of
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.switches import torch_switches
from shardir.frontend.traced_step import TracedStep, trace_step
from shardir.frontend.tracing.calls import CallRequest
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.frontend.tracing.trace import ONE_RANK, Loss, Part, roots_of
from shardir.frontend.tracing.variables import Variables
from shardir.frontend.training.optimizers import fits_in_program
from shardir.interop.autocast import AutocastState
from shardir.options.definitions import Options
from shardir.runtime.hyperparameters import structure_of
from shardir.support.progress import Progress


class Mode(NamedTuple):
    """The kind of a call. The default is a training step."""

    evaluate: bool = False
    """Whether it is `step.evaluate(batch, fn)`."""
    fn: Loss | None = None
    call: CallRequest | None = None
    """For a call of a distributed model: the backward pass that it needs."""


class SourceModel:
    """A model with its loss, optimizers and options: all that it takes to trace a step."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        optimizers: list[torch.optim.Optimizer],
        loss: Loss | None,
        device: torch.device,
        mesh: Mesh = ONE_RANK,
    ) -> None:
        self.model = model
        self.options = options
        self.optimizers = optimizers
        self.device = device
        self.mesh = mesh
        self.part: Part | None = None
        self._loss = loss

    @property
    def in_program(self) -> torch.optim.Optimizer | None:
        """The optimizer whose update is part of the programs. With none, they return gradients."""
        return self.optimizers[0] if fits_in_program(self.optimizers) else None

    def roots(self, mode: Mode) -> dict[str, Any]:
        """Returns the objects from which the guards reach all the Python state of a trace."""
        return roots_of(self.model, mode.fn if mode.evaluate else self._loss)

    def settings(self, mode: Mode) -> object:
        """Returns what a trace depends on that cannot be reached from the roots."""
        autocast = AutocastState.current("cpu"), AutocastState.current(self.device.type)
        optimizers = [] if mode.evaluate else self.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        members = [list(map(id, group["params"])) for group in groups]
        flags = structure_of(self.in_program) if groups else None
        dtype = torch.get_default_dtype()
        return mode.evaluate, mode.call, dtype, autocast, members, flags, torch_switches()

    def trace(
        self, batch: Any, mode: Mode, on_scope: Callable[[Scope], None], variables: Variables
    ) -> TracedStep:
        """Runs the model's Python, with symbols for `variables`.

        `on_scope` is told what the trace could read, even if it then fails.
        """
        if mode.evaluate:
            options = self.options.for_evaluation()
            return self._trace(batch, options, None, mode.fn, mode, on_scope, variables)
        optimizer = self.in_program or self.optimizers
        return self._trace(batch, self.options, optimizer, self._loss, mode, on_scope, variables)

    def _trace(
        self,
        batch: Any,
        options: Options,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
        loss: Loss | None,
        mode: Mode,
        on_scope: Callable[[Scope], None],
        variables: Variables,
    ) -> TracedStep:
        with Progress("tracing the model"):
            return trace_step(
                self.model,
                batch,
                options,
                optimizer,
                loss,
                eval_mode=mode.evaluate,
                follows_outside=True,
                on_scope=on_scope,
                variables=variables,
                call=mode.call,
                device=self.device,
                mesh=self.mesh,
                part=self.part,
            )


def weights_of(model: torch.nn.Module, module: ModuleOp) -> dict[str, torch.Tensor]:
    """Returns the model's own tensors for a program's parameters and buffers.

    `state_dict` would not do: it gives copies, after hooks that may change them.
    """
    states = (each for each in states_of(module).values() if each.role in ("parameter", "buffer"))
    declared = (name for state in states for name in (state.symbol, *state.aliases))
    stacks = stacks_of(module)
    names = {twin for name in declared for twin in twins_of(stacks, name)}
    tensors = (tensor for tensor in tensors_in(model) if tensor.name in names)
    return {
        name: value
        for tensor in tensors
        for name, value in dict.fromkeys((tensor.name, *tensor.aliases), tensor.in_shape).items()
    }
