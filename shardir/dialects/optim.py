"""The `optim` dialect: one parameter's update. The back end fuses neighbouring updates into one kernel call."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from xdsl.dialects.builtin import f64
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import Pure

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.dist.types import is_tensor
from shardir.dialects.rules.rule import Rule, Signature
from shardir.errors import ShardirError


class UpdateOp(RuledOp):
    """`%param', %slots'... = optim.x(%param, %grad, %slots..., %hyperparameters..., %grad_scale, %skip)`

    Slots are the optimizer's state. Hyperparameters are `f64` scalars, of which the trailing ones may be left
    out. Two scalar tensors may follow them: the gradient is divided by `grad_scale`, and where `skip` is
    not zero nothing changes. The gradient may be of a narrower dtype than the parameter.
    """

    traits = traits_def(Pure())
    slot_names: ClassVar[tuple[str, ...]]
    slot_counts: ClassVar[tuple[int, ...]]
    defaults: ClassVar[dict[str, float]]

    @property
    def parameter(self) -> SSAValue:
        return self.operands[0]

    @property
    def gradient(self) -> SSAValue:
        return self.operands[1]

    @property
    def slots(self) -> dict[str, SSAValue]:
        return dict(zip(self.slot_names, self._operands[2 : len(self.results) + 1], strict=False))

    @property
    def hyperparameters(self) -> dict[str, SSAValue]:
        return dict(zip(self.defaults, (v for v in self._operands if not is_tensor(v)), strict=False))

    @property
    def guards(self) -> dict[str, SSAValue]:
        return dict(zip(("grad_scale", "skip"), self.tensors[len(self.results) + 1 :], strict=False))

    def make_rule(self, signature: Signature) -> Rule:
        inputs, outputs = ([range(len(shape)) for shape in side] for side in (signature.inputs, signature.outputs))
        # A step count lacks the parameter's factors, yet is no reduction over them.
        return replace(signature.rule((inputs, outputs)), whole=frozenset())

    def check(self) -> None:
        if len(self.results) - 1 not in self.slot_counts:
            raise ShardirError(f"expected results for the parameter and its slots: {', '.join(self.slot_names)}")
        scalars = list(self.hyperparameters.values())
        expected = [*self.tensors[: len(self.results) + 1], *scalars, *self.guards.values()]
        if (
            list(self.operands) != expected
            or len(self.tensors) <= len(self.results)
            or any(v.type != f64 for v in scalars)
            or not scalars
        ):
            raise ShardirError(
                f"expected the parameter, its gradient, its slots, then f64 values for {', '.join(self.defaults)}"
            )
        super().check()


class SgdOp(UpdateOp):
    """`torch.optim.SGD`, with the attributes `nesterov` and `maximize`. It has slots only with momentum."""

    name = "optim.sgd"
    slot_names = ("momentum_buffer", "step")
    slot_counts = (0, 2)
    defaults = {"lr": 1e-3, "weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0}


class AdamOp(UpdateOp):
    """`torch.optim.Adam`, with the attributes `maximize` and `decoupled` (AdamW). The last slot is AMSGrad's."""

    name = "optim.adam"
    slot_names = ("exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq")
    slot_counts = (3, 4)
    defaults = {"lr": 1e-3, "weight_decay": 0.0, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}


Optim = Dialect("optim", [SgdOp, AdamOp])
