"""Builds a step's update phase: the gradient norm, clipping, loss scaling and the optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.builtin import f64
from xdsl.ir import Block, SSAValue

from shardir.dialects.attributes import to_attrs
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import StateOp, StoreOp
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.dialects.optim import GradientOp
from shardir.frontend.importer.core import CoreBuilder
from shardir.frontend.importer.importer import origin_attr
from shardir.frontend.training.optimizers import Group
from shardir.options.definitions import Options

LOSS_SCALE = "loss_scale"
GOOD_STEPS = "loss_scale.good_steps"
"""The state that counts the steps since the loss scale last changed."""

# These are the defaults of `torch.amp.GradScaler`, which also doubles and halves.
FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
_SCALAR = Tensor((), "f32")


class _Scaling(NamedTuple):
    """What the norm of the gradients decides about one update. What is not needed is None."""

    norm: SSAValue | None = None
    """The norm of the gradients, without the loss scale."""
    divisor: SSAValue | None = None
    """Dividing each gradient by this undoes the loss scale, and clips."""
    skip: SSAValue | None = None
    """Is 1 if the norm is not finite, so that the step must change nothing, and else 0."""


@dataclass
class Update:
    """Appends to a step what follows the backward pass.

    One of three methods does so. `emit` adds the optimizer itself, `returned` prepares the
    gradients for an optimizer outside the program, and `marked` leaves them as they are.
    """

    b: CoreBuilder
    block: Block
    declare: Callable[[str, str, Tensor, str | None, float], StateOp]
    """Adds a state to the program: see `Startup.add_fill`."""
    states: Mapping[str, StateOp]
    gradients: Mapping[str, SSAValue]
    """By the name of their parameter."""
    _marked: dict[str, SSAValue] = field(default_factory=dict)

    def emit(
        self, groups: Sequence[Group], options: Options, scale: SSAValue | None
    ) -> SSAValue | None:
        """Emits the optimizer's update, and returns the gradient norm if the options need one."""
        norm, divisor, skip = self._scaling(options, scale)
        guards = [value for value in (divisor, skip) if value is not None]
        for group in groups:
            hyperparameters = [self._new_argument(name) for name in group.hyperparameters]
            for name in group.parameters:
                if name in self.gradients:
                    self._optimize(name, group, [*hyperparameters, *guards])
        return norm

    def returned(self, options: Options, scale: SSAValue | None) -> list[SSAValue]:
        """Returns the gradients, and if the options need a norm, their divisor and that norm."""
        norm, divisor, _ = self._scaling(options, scale)
        gradients = self.marked()
        if norm is None:
            return gradients
        return [*gradients, divisor or self.b.full(_SCALAR, 1.0), norm]

    def marked(self) -> list[SSAValue]:
        """Returns the gradients, each marked with the name of its parameter."""
        gradients = []
        for name in self.gradients:
            self._belong_to(name)
            gradients.append(self._gradient(name))
        self._belong_to("")
        return gradients

    def _new_argument(self, hyperparameter: str) -> SSAValue:
        argument = self.block.insert_arg(f64, len(self.block.args))
        argument.name_hint = hyperparameter.replace("1", "_one").replace("2", "_two")
        return argument

    def _optimize(self, name: str, group: Group, scalars: Sequence[SSAValue]) -> None:
        """Emits the loads, the optimizer's op and the stores for one parameter."""
        self._belong_to(name)
        states = [self.states[name], *(self._declare_slot(name, slot) for slot in group.slots)]
        parameter, *slots = (self.b.load(state) for state in states)
        op = group.op.create(
            operands=[parameter, self._gradient(name), *slots, *scalars],
            result_types=[state.type for state in states],
            attributes=to_attrs(group.flags),
        )
        self.b.insert(op)
        for result, state in zip(op.results, states, strict=True):
            self.b.insert(StoreOp.of(result, state.symbol))

    def _declare_slot(self, parameter: str, slot: str) -> StateOp:
        name = f"{parameter}.{slot}"
        if slot == "step":
            return self.declare(name, "counter", _SCALAR, parameter, 0)
        shape, dtype, _ = self.states[parameter].tensor
        moment = Tensor(shape, "f32" if dtype in ("f16", "bf16") else dtype)
        return self.declare(name, "moment", moment, parameter, 0)

    def _scaling(self, options: Options, scale: SSAValue | None) -> _Scaling:
        """Emits the gradient norm and what follows from it. `scale` is the loss scale, if any."""
        b = self.b
        limit = options.clip_grad_norm
        if limit is None and not options.may_skip:
            return _Scaling()
        norm = self._norm()
        if scale is not None:
            norm = b.aten("div", norm, scale)
        divisor = scale
        if limit is not None and math.isfinite(limit):
            padded = b.aten("add", norm, other=1e-6)  # as in `torch.nn.utils.clip_grad_norm_`
            excess = b.aten("clamp", b.aten("div", padded, other=limit), min=1.0)
            divisor = excess if scale is None else b.aten("mul", excess, scale)
        if not options.may_skip:
            return _Scaling(norm, divisor)
        is_finite = b.aten("lt", norm, dtype="i1", other=math.inf)  # false for NaN too
        overflow = b.aten("logical_not", is_finite)
        if scale is not None:
            self._rescale(scale, overflow)
        return _Scaling(norm, divisor or b.full(_SCALAR, 1.0), b.cast(overflow, "f32"))

    def _norm(self) -> SSAValue:
        dtypes = {tensor_of(gradient).dtype for gradient in self.gradients.values()}
        dtype = "f64" if "f64" in dtypes else "f32"
        squares = []
        for name in self.gradients:
            self._belong_to(name)
            squares.append(self.b.aten("square_sum", self._gradient(name), shape=(), dtype=dtype))
        self._belong_to("")
        stacked = self.b.aten("stack", *squares, shape=(len(squares),), dim=0)
        return self.b.aten("sqrt", self.b.sum(stacked))

    def _rescale(self, scale: SSAValue, overflow: SSAValue) -> None:
        """Halves the loss scale after an overflow, and doubles it after enough steps with none."""
        b = self.b
        counter = self.declare(GOOD_STEPS, "counter", _SCALAR, None, 0)
        good_steps = b.aten("add", b.load(counter), other=1)
        may_grow = b.aten("ge", good_steps, dtype="i1", other=GROWTH_INTERVAL)
        doubled = b.aten("clamp", b.aten("mul", scale, other=2.0), max=2.0**127)  # finite in fp32
        halved = b.aten("mul", scale, other=0.5)
        without_overflow = b.aten("where", may_grow, doubled, scale)
        b.insert(StoreOp.of(b.aten("where", overflow, halved, without_overflow), LOSS_SCALE))
        has_changed = b.aten("logical_or", overflow, may_grow)
        good_steps = b.aten("masked_fill", good_steps, has_changed, dtype="f32", value=0)
        b.insert(StoreOp.of(good_steps, GOOD_STEPS))

    def _gradient(self, name: str) -> SSAValue:
        """Returns a parameter's gradient, marked as such.

        The mark goes right before the first use, which is where any slicing of it will then happen.
        """
        if name not in self._marked:
            self._marked[name] = self.b.insert(GradientOp.of(self.gradients[name], name)).result
        return self._marked[name]

    def _belong_to(self, parameter: str) -> None:
        """Attributes the next ops to the module of `parameter`, or for "" to the whole model."""
        self.b.origin = origin_attr(Origin(Phase.UPDATE, parameter.rpartition(".")[0]))
