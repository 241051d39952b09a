"""What a trace is asked for, and what it gives. `tracer.py` turns the one into the other."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.surroundings import Surroundings
from shardir.frontend.tracing.calls import CallRequest, TracedCall
from shardir.frontend.tracing.devices import HOST
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.readings import Reading
from shardir.frontend.tracing.tape import RecordedCall, Value
from shardir.frontend.tracing.variables import Variables
from shardir.interop import trees
from shardir.support.errors import ShardirError

Loss = Callable[[torch.nn.Module, Any], Any]

ONE_RANK = Mesh(dp=1)


class Part(NamedTuple):
    """Where a traced module lies in the model whose names its program uses."""

    root: torch.nn.Module
    name: str


@dataclass(frozen=True)
class Job:
    """What to trace: a model, an example batch, and how the model is called."""

    model: torch.nn.Module
    states: Sequence[ModelTensor]
    batch: Any
    loss: Loss | None
    """Runs in place of the model's call."""
    trained: Collection[str] | None
    """The names of the parameters that the optimizer holds. None traces the forward pass only."""
    precision: torch.dtype | None
    eval_mode: bool = False
    """Whether to call `model.eval()` first. Its effects last only as long as the trace."""
    on_scope: Callable[[Scope], None] | None = None
    """Is called with what each run of the model could read, even if the run fails."""
    variables: Variables = field(default_factory=Variables)
    """The dims and numbers to leave symbolic."""
    call: CallRequest | None = None
    """Set for a call in the user's own loop, where `loss` gives the model's outputs."""
    device: torch.device = HOST
    """Where the step runs. The model finds its weights and its batch there."""
    mesh: Mesh = ONE_RANK
    """What the model's constraints and manual regions refer to."""
    part: Part | None = None
    """Set if `model` is called by the Python of a larger one."""

    @property
    def prefix(self) -> str:
        """The name that the program has for `model`."""
        return self.part.name if self.part else ""


@dataclass
class Trace:
    """The result of tracing a job: the inputs and the outputs of a tape.

    The calls between them are not listed. `tape.needed` finds them from the outputs.
    """

    states: dict[str, Value] = field(default_factory=dict)
    """The input that stands for each parameter and buffer, by name."""
    batch: list[Value] = field(default_factory=list)
    loss_scale: Value | None = None
    outputs: list[Value] = field(default_factory=list)
    output_tree: trees.Tree = field(default_factory=dict)
    metrics: list[Value] = field(default_factory=list)
    metrics_tree: trees.Tree | None = None
    gradients: dict[str, Value] = field(default_factory=dict)
    writes: dict[str, Value] = field(default_factory=dict)
    """The new value of each state that the model changes."""
    draws: list[RecordedCall] = field(default_factory=list)
    """The random calls, in the order in which they draw."""
    outside: list[tuple[torch.Tensor, Value]] = field(default_factory=list)
    """The tensors that it read from outside the model and the batch, such as a teacher's."""
    stored: list[Value] = field(default_factory=list)
    """The tensors that it leaves in Python objects."""
    assertions: list[Value] = field(default_factory=list)
    """The results of the model's checks, which nothing uses but each step must make."""
    readings: list[Reading] = field(default_factory=list)
    call: TracedCall | None = None
    default_tiles: dict[str, int] = field(default_factory=dict)
    """The number of tiles that one device would need for each head, by the head's module."""
    constraints: list[Value] = field(default_factory=list)
    """The results of `shardir.constrain`."""
    reads_mesh: bool = False
    """Whether it has a manual region, and so holds only for the job's mesh."""
    inexact: ShardirError | None = None
    """Why its random numbers cannot be those of one device, if they cannot."""
    surroundings: Surroundings = field(init=False)

    @property
    def results(self) -> list[Value]:
        """All that the step gives or changes. It starts with the outputs and the metrics."""
        gradients = list(self.gradients.values())
        if self.call:
            gradients += self.call.input_gradients.values()
        return [*self.outputs, *self.metrics, *self.stored, *gradients, *self.writes.values()]

    def kept(self, exact: bool) -> list[Value]:
        """Returns all that a program must compute, starting with `results`.

        That includes its assertions. With `exact` random numbers, it includes unused draws too,
        since they move the generator.
        """
        draws = self.draws if exact else []
        drawn = (value for call in draws for value in call.results if value)
        return [*self.results, *self.assertions, *drawn]


def roots_of(model: torch.nn.Module, loss: Loss | None) -> dict[str, Any]:
    """Returns the objects from which a trace can reach Python state, beside global variables."""
    return {"model": model, "loss": loss}
