"""The update phase: the gradient norm, clipping, loss scaling and the optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects.builtin import f64
from xdsl.ir import Block, SSAValue

from shardir.dialects.attributes import to_attrs
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import StateOp, StoreOp
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.dialects.optim import GradientOp
from shardir.frontend.importer.core import Core
from shardir.frontend.importer.importer import origin_attr
from shardir.frontend.training.optimizers import Group
from shardir.options import Options

LOSS_SCALE, GOOD_STEPS = "loss_scale", "loss_scale.good_steps"
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
"""As in `torch.amp.GradScaler`, which also doubles and halves."""

_SCALAR = Tensor((), "f32")


@dataclass
class Update:
    """`declare(name, role, tensor, of, first value)` adds a state to the program."""

    b: Core
    block: Block
    declare: Callable[[str, str, Tensor, str | None, float], StateOp]
    states: Mapping[str, StateOp]
    gradients: Mapping[str, SSAValue]
    _marked: dict[str, SSAValue] = field(default_factory=dict)

    def emit(self, groups: Sequence[Group], options: Options, scale: SSAValue | None) -> SSAValue | None:
        """Returns the norm of the unscaled gradients, if clipping or skipping needs it."""
        needs_norm = options.clip_grad_norm is not None or options.may_skip
        norm, guards = self._guards(options, scale) if needs_norm else (None, [])
        for group in groups:
            hyperparameters = [self.block.insert_arg(f64, len(self.block.args)) for _ in group.hyperparameters]
            for argument, name in zip(hyperparameters, group.hyperparameters, strict=True):
                argument.name_hint = name.replace("1", "_one").replace("2", "_two")
            for name in group.parameters:
                if name in self.gradients:
                    self._optimize(name, group, [*hyperparameters, *guards])
        return norm

    def returned(self, options: Options, scale: SSAValue | None) -> list[SSAValue]:
        """For an update outside the program: the gradients, then what to divide them by and their norm, if needed."""
        needs_norm = options.clip_grad_norm is not None or options.may_skip
        norm, guards = self._guards(options, scale) if needs_norm else (None, [])
        gradients = self.marked()
        return gradients if norm is None else [*gradients, guards[0] if guards else self.b.full(_SCALAR, 1.0), norm]

    def marked(self) -> list[SSAValue]:
        gradients = []
        for name in self.gradients:
            self._belong_to(name)
            gradients.append(self._gradient(name))
        self._belong_to("")
        return gradients

    def _optimize(self, name: str, group: Group, scalars: Sequence[SSAValue]) -> None:
        self._belong_to(name)
        shape, dtype, _ = self.states[name].tensor
        moment = Tensor(shape, "f32" if dtype in ("f16", "bf16") else dtype)
        states = [self.states[name]]
        for slot in group.slots:
            role, tensor = ("counter", _SCALAR) if slot == "step" else ("moment", moment)
            states.append(self.declare(f"{name}.{slot}", role, tensor, name, 0))
        parameter, *slots = (self.b.load(state) for state in states)
        operands = [parameter, self._gradient(name), *slots, *scalars]
        types = [state.type for state in states]
        op = self.b.insert(group.op.create(operands=operands, result_types=types, attributes=to_attrs(group.flags)))
        for result, state in zip(op.results, states, strict=True):
            self.b.insert(StoreOp.of(result, state.symbol))

    def _guards(self, options: Options, scale: SSAValue | None) -> tuple[SSAValue, list[SSAValue]]:
        """The norm, what the optimizer divides each gradient by, and whether it skips the step."""
        b, limit = self.b, options.clip_grad_norm
        norm, divisor = self._norm(), scale
        norm = norm if scale is None else b.aten("div", norm, scale)
        if limit is not None and math.isfinite(limit):
            excess = b.aten("clamp", b.aten("div", b.aten("add", norm, other=1e-6), other=limit), min=1.0)
            divisor = excess if scale is None else b.aten("mul", excess, scale)
        if not options.may_skip:
            return norm, [] if divisor is None else [divisor]
        overflow = b.aten("logical_not", b.aten("lt", norm, dtype="i1", other=math.inf))
        if scale is not None:
            self._rescale(scale, overflow)
        return norm, [divisor or b.full(_SCALAR, 1.0), b.cast(overflow, "f32")]

    def _norm(self) -> SSAValue:
        dtype = "f64" if any(tensor_of(gradient).dtype == "f64" for gradient in self.gradients.values()) else "f32"
        squares = []
        for name in self.gradients:
            self._belong_to(name)
            squares.append(self.b.aten("square_sum", self._gradient(name), shape=(), dtype=dtype))
        self._belong_to("")
        return self.b.aten("sqrt", self.b.sum(self.b.aten("stack", *squares, shape=(len(squares),), dim=0)))

    def _rescale(self, scale: SSAValue, overflow: SSAValue) -> None:
        """Halves the scale after an overflow, and doubles it after enough steps with none."""
        b = self.b
        good = b.aten("add", self.b.load(self.declare(GOOD_STEPS, "counter", _SCALAR, None, 0)), other=1)
        due = b.aten("ge", good, dtype="i1", other=GROWTH_INTERVAL)
        doubled = b.aten("clamp", b.aten("mul", scale, other=2.0), max=2.0**127)
        following = b.aten("where", overflow, b.aten("mul", scale, other=0.5), b.aten("where", due, doubled, scale))
        b.insert(StoreOp.of(following, LOSS_SCALE))
        good = b.aten("masked_fill", good, b.aten("logical_or", overflow, due), dtype="f32", value=0)
        b.insert(StoreOp.of(good, GOOD_STEPS))

    def _gradient(self, name: str) -> SSAValue:
        """Marks a gradient right before its first use, which is where any slicing of it will then happen."""
        if name not in self._marked:
            self._marked[name] = self.b.insert(GradientOp.of(self.gradients[name], name)).result
        return self._marked[name]

    def _belong_to(self, parameter: str) -> None:
        self.b.origin = origin_attr(Origin(Phase.UPDATE, parameter.rpartition(".")[0]))
