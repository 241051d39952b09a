"""The calling convention: what a program's arguments and results mean to its caller.

The arguments are the batch's tensors, the results of the row plan, the seeds and the
hyperparameters. The results are the outputs, the metrics, the stored tensors, the inputs'
gradients, the parameters' gradients and the gradient norm. Both come in that order, and any part
may be missing.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module_attributes import read_attributes, write_attributes
from shardir.support.errors import ShardirError

Tree = dict[str, Any]
"""The nesting of a batch or an output, as `shardir.interop.trees` describes it."""


class Hyperparameter(NamedTuple):
    """An `f64` argument that holds a value of one of the optimizer's parameter groups."""

    group: int
    name: str
    default: float


ADAM_MOMENTS = 2
"""How many copies of each parameter Adam keeps."""


class Held(NamedTuple):
    """The memory that a caller holds for each parameter whose gradient the program returns.

    The update then runs outside the program, but its state still counts towards the peak.
    """

    moments: int = ADAM_MOMENTS
    """The optimizer's state, in fp32 copies of the parameter."""
    gradients: bool = False
    """Whether the caller keeps the gradient of an earlier run."""


@dataclass(frozen=True, kw_only=True)
class CallingConvention:
    """Describes the arguments and results of a program's entry function, each in their order.

    Each field is stored on the module as `shardir.<name>`. A program that was written by hand may
    have none of them.
    """

    training: bool = False
    """Whether the step updates the parameters."""
    inputs: Tree | None = None
    """The batch, whose leaves are the first arguments.

    Without a tree, arguments are passed by position.
    """
    outputs: Tree | None = None
    """The loss or the model's output, whose leaves are the first results."""
    metrics: Tree | None = None
    """What `loss=` returned beside the loss. Its leaves are the next results."""
    stored: int = 0
    """How many of the next results stay sharded.

    They are the outputs of a call, and then any tensors that the forward pass leaves in attributes
    of the model. If the program has a `dist.yield`, it yields these.
    """
    deferred: tuple[int, ...] = ()
    """The positions among those at which a packed program gives an empty tensor.

    A caller that reads one gets it from the dense program.
    """
    input_gradients: int = 0
    """How many of the next results are gradients of the batch's tensors."""
    gradients: tuple[str, ...] = ()
    """The parameters whose gradients are the next results, for an update outside the program."""
    unreduced: bool = False
    """Whether those gradients may be partial sums."""
    more_moments: int = 0
    """How many more copies of those parameters the optimizer outside the program holds than Adam
    would.
    """
    keeps_gradients: bool = False
    """Whether the caller holds the gradients of an earlier run during this one."""
    is_call: bool = False
    """Whether the program is one call of a model in the user's own loop."""
    seeds: int = 0
    """How many arguments after the batch are gradients of a call's outputs."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """The last arguments: the values of the optimizer's groups that may change at each step."""
    groups: tuple[tuple[str, ...], ...] = ()
    """The names of the parameters in each of the optimizer's groups."""
    grad_norm: bool = False
    """Whether the last result is the gradient norm.

    With `gradients`, the result before it is the number to divide them by.
    """
    needs_model: bool = False
    """Whether the program has guards that only the step which traced it can check.

    Without that step, it runs only at its symbols' examples.
    """

    def end_of_batch(self, arguments: int) -> int:
        """Returns how many of that many arguments come before the seeds and hyperparameters."""
        return arguments - self.seeds - len(self.hyperparameters)

    def gradient_positions(self, results: int) -> range:
        """Returns where the parameters' gradients lie among that many results."""
        if not self.gradients:
            return range(0)
        end = results - 2 if self.grad_norm else results  # the divisor and the norm follow
        return range(end - len(self.gradients), end)


_FIELDS = [field.name for field in fields(CallingConvention)]


def convention_of(module: ModuleOp) -> CallingConvention:
    """Reads a module's calling convention, and refuses one that is malformed."""
    stored = read_attributes(module, _FIELDS)
    stored["hyperparameters"] = _hyperparameters(stored.get("hyperparameters", ()))
    for name in ("stored", "input_gradients", "seeds", "more_moments"):
        count = stored.get(name, 0)
        if type(count) is not int or count < 0:
            raise ShardirError(f"shardir.{name} must be a count")
    names = stored.get("gradients", ())
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise ShardirError("shardir.gradients must be a list of parameters' names")
    return CallingConvention(**stored)


def set_convention(module: ModuleOp, convention: CallingConvention) -> None:
    """Stores a calling convention on a module. Fields that are false or empty are left out."""
    values = {name: getattr(convention, name) for name in _FIELDS}
    values["hyperparameters"] = [item._asdict() for item in convention.hyperparameters]
    write_attributes(module, {name: value or None for name, value in values.items()})


def _hyperparameters(stored: object) -> tuple[Hyperparameter, ...]:
    if not isinstance(stored, tuple) or not all(map(_is_hyperparameter, stored)):
        raise ShardirError("shardir.hyperparameters must be a list of {group, name, default}")
    return tuple(Hyperparameter(item["group"], item["name"], item["default"]) for item in stored)


def _is_hyperparameter(item: object) -> bool:
    types = {"group": int, "name": str, "default": int | float}
    if not isinstance(item, dict):
        return False
    return all(isinstance(item.get(key), type_) for key, type_ in types.items())
