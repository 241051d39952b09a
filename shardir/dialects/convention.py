"""The calling convention: how a batch and an optimizer map to the step's arguments, and its results to an output."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module_attributes import read_attributes, write_attributes
from shardir.errors import ShardirError

Tree = dict[str, Any]
"""The nesting of a batch or an output, as `shardir.interop.trees` describes it."""


class Hyperparameter(NamedTuple):
    """An `f64` argument that holds a value of one of the optimizer's parameter groups."""

    group: int
    name: str
    default: float


ADAM_MOMENTS = 2


class Held(NamedTuple):
    """What the caller of a program that returns gradients holds beside it, for each of those parameters."""

    moments: int = ADAM_MOMENTS
    """The optimizer's state, in fp32 copies of the parameter."""
    gradients: bool = False
    """Whether it keeps the gradient of an earlier run."""


@dataclass(frozen=True, kw_only=True)
class CallingConvention:
    """Each field is stored as `shardir.<name>`. A program that was written by hand may have none of them."""

    training: bool = False
    """Whether the step updates the parameters."""
    inputs: Tree | None = None
    """The batch, whose leaves are the first arguments. Without a tree, arguments are passed by position."""
    outputs: Tree | None = None
    """The loss or the model's output, whose leaves are the first results."""
    metrics: Tree | None = None
    """What `loss=` returned beside the loss. Its leaves are the next results."""
    stored: int = 0
    """How many of the next results stay sharded: the outputs of a call, and then any tensors that the forward pass
    leaves in attributes of the model. A program that yields does so with these."""
    input_gradients: int = 0
    """How many of the next results are gradients of the batch's tensors."""
    gradients: tuple[str, ...] = ()
    """The parameters whose gradients are the next results, for an update outside the program."""
    unreduced: bool = False
    """Whether those may be partial sums."""
    more_moments: int = 0
    """How many more copies of those parameters the optimizer outside the program holds than Adam would."""
    keeps_gradients: bool = False
    """Whether the caller holds the gradients of an earlier run during this one."""
    is_call: bool = False
    """Whether the program is one call of a model in the user's own loop."""
    seeds: int = 0
    """How many arguments after the batch are gradients of a call's outputs."""
    hyperparameters: tuple[Hyperparameter, ...] = ()
    """The last arguments."""
    groups: tuple[tuple[str, ...], ...] = ()
    """The names of the parameters in each of the optimizer's groups."""
    grad_norm: bool = False
    """Whether the last result is the gradient norm. With `gradients`, the one before it is what to divide them by."""
    needs_model: bool = False
    """Whether it has guards that only the step which traced it can check. Elsewhere it runs only at its examples."""

    def gradient_positions(self, results: int) -> range:
        end = results - (2 if self.grad_norm else 0)
        return range(end - len(self.gradients), end) if self.gradients else range(0)


_FIELDS = [field.name for field in fields(CallingConvention)]


def convention_of(module: ModuleOp) -> CallingConvention:
    stored = read_attributes(module, _FIELDS)
    stored["hyperparameters"] = _hyperparameters(stored.get("hyperparameters", ()))
    for name in ("stored", "input_gradients", "seeds", "more_moments"):
        if type(count := stored.get(name, 0)) is not int or count < 0:
            raise ShardirError(f"shardir.{name} must be a count")
    if not isinstance(names := stored.get("gradients", ()), tuple) or not all(isinstance(name, str) for name in names):
        raise ShardirError("shardir.gradients must be a list of parameters' names")
    return CallingConvention(**stored)


def set_convention(module: ModuleOp, convention: CallingConvention) -> None:
    values = {name: getattr(convention, name) for name in _FIELDS}
    values["hyperparameters"] = [item._asdict() for item in convention.hyperparameters]
    write_attributes(module, {name: value or None for name, value in values.items()})


def _hyperparameters(stored: object) -> tuple[Hyperparameter, ...]:
    if not isinstance(stored, tuple) or not all(map(_is_hyperparameter, stored)):
        raise ShardirError("shardir.hyperparameters must be a list of {group, name, default}")
    return tuple(Hyperparameter(item["group"], item["name"], item["default"]) for item in stored)


def _is_hyperparameter(item: object) -> bool:
    types = {"group": int, "name": str, "default": int | float}
    return isinstance(item, dict) and all(isinstance(item.get(key), type_) for key, type_ in types.items())
