"""The `optim` dialect: a marker on each gradient, and the optimizers' updates, alone and fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, StringAttr, f64
from xdsl.ir import Attribute, Block, Dialect, SSAValue
from xdsl.irdl import (
    attr_def,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import Pure

from shardir.dialects.attributes import symbol_ref
from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.constraints import flag
from shardir.dialects.dist.state import STATE_NAME
from shardir.dialects.dist.types import TENSOR, check_same_shape_and_dtype, is_tensor, with_layout
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.syntax import Operand, ResultType
from shardir.support.errors import ShardirError


@declared_op
class GradientOp(RuledOp, DeclaredOp):
    """Marks its operand, `.gradient`, as a parameter's gradient, and returns it unchanged.

        %g = optim.gradient %computed of @w : type

    The result's type says in what layout the gradient is wanted, whatever then uses it: `propagate`
    gives it the parameter's, and ZeRO splits that further. `insert-reshards` replaces the op by a
    reshard to that layout.
    """

    name = "optim.gradient"

    gradient = operand_def(TENSOR)
    result = result_def(TENSOR)
    state = attr_def(STATE_NAME)

    traits = traits_def(Pure())
    assembly_format = (
        "custom<Operand>($gradient, type($gradient)) `of` $state attr-dict "
        "custom<ResultType>(type($result))"
    )
    custom_directives = (Operand, ResultType)

    @classmethod
    def of(cls, gradient: SSAValue, parameter: str) -> Self:
        attributes = {"state": symbol_ref(parameter)}
        return cls.create(
            operands=[gradient], result_types=[with_layout(gradient, None)], attributes=attributes
        )

    @property
    def symbol(self) -> str:
        """The name of the parameter."""
        return self.state.root_reference.data

    @property
    def signature(self) -> Signature:
        # Without the parameter's name, the markers of like parameters share one rule.
        return replace(super().signature, args={})

    def make_rule(self, signature: Signature) -> Rule:
        return signature.rule("...->...")

    def check(self) -> None:
        check_same_shape_and_dtype(self.gradient, self.result)


class UpdateOp(RuledOp, CallSyntax, DeclaredOp):
    """The base of the ops that update a `.parameter`, and its optimizer's state, by a `.gradient`.

        %param', %slots'... = optim.x(%param, %grad, %slots..., %hyperparameters..., %guards...)

    Slots are the optimizer's state. Hyperparameters are `f64` scalars, of which the trailing ones
    may be left out. The guards are up to two scalar tensors: the gradient is divided by
    `grad_scale`, and where `skip` is not zero nothing changes. The gradient may be of a narrower
    dtype than the parameter.
    """

    parameter = operand_def(TENSOR)
    gradient = operand_def(TENSOR)
    rest = var_operand_def()
    """The slots, hyperparameters and guards.

    The number of results and the types tell them apart.
    """
    updated = var_result_def(TENSOR)
    maximize = opt_attr_def(flag("maximize"))

    traits = traits_def(Pure())

    SLOT_NAMES: ClassVar[tuple[str, ...]]
    SLOT_COUNTS: ClassVar[tuple[int, ...]]
    """How many of the slots an op may have."""
    DEFAULTS: ClassVar[dict[str, float]]
    """The hyperparameters with their defaults, in the order of the operands."""

    @property
    def slots(self) -> dict[str, SSAValue]:
        slots = self._operands[2 : len(self.results) + 1]
        return dict(zip(self.SLOT_NAMES, slots, strict=False))

    @property
    def hyperparameters(self) -> dict[str, SSAValue]:
        scalars = (value for value in self._operands if not is_tensor(value))
        return dict(zip(self.DEFAULTS, scalars, strict=False))

    @property
    def guards(self) -> dict[str, SSAValue]:
        guards = self.tensors[len(self.results) + 1 :]
        return dict(zip(("grad_scale", "skip"), guards, strict=False))

    def make_rule(self, signature: Signature) -> Rule:
        # The update is pointwise: dim i of every tensor is factor i.
        inputs = [range(len(shape)) for shape in signature.inputs]
        outputs = [range(len(shape)) for shape in signature.outputs]
        # A step count lacks the parameter's factors, yet is no reduction over them.
        return replace(signature.rule((inputs, outputs)), whole=frozenset())

    def check(self) -> None:
        if len(self.results) - 1 not in self.SLOT_COUNTS:
            raise ShardirError(
                f"expected results for the parameter and its slots: {', '.join(self.SLOT_NAMES)}"
            )
        if not self._has_operands_in_order():
            names = ", ".join(self.DEFAULTS)
            raise ShardirError(
                f"expected the parameter, its gradient, its slots, then f64 values for {names}"
            )
        super().check()

    def _has_operands_in_order(self) -> bool:
        leading = self.tensors[: len(self.results) + 1]
        scalars = list(self.hyperparameters.values())
        return (
            len(leading) == len(self.results) + 1
            and bool(scalars)
            and all(scalar.type == f64 for scalar in scalars)
            and list(self.operands) == [*leading, *scalars, *self.guards.values()]
        )


@declared_op
class SgdOp(UpdateOp):
    """`torch.optim.SGD`. It has slots only with momentum."""

    name = "optim.sgd"

    nesterov = opt_attr_def(flag("nesterov"))

    SLOT_NAMES: ClassVar[tuple[str, ...]] = ("momentum_buffer", "step")
    SLOT_COUNTS: ClassVar[tuple[int, ...]] = (0, 2)
    DEFAULTS: ClassVar[dict[str, float]] = {
        "lr": 1e-3,
        "weight_decay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
    }


@declared_op
class AdamOp(UpdateOp):
    """`torch.optim.Adam`, or with `decoupled` AdamW. The last slot is AMSGrad's."""

    name = "optim.adam"

    decoupled = opt_attr_def(flag("decoupled"))

    SLOT_NAMES: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq")
    SLOT_COUNTS: ClassVar[tuple[int, ...]] = (3, 4)
    DEFAULTS: ClassVar[dict[str, float]] = {
        "lr": 1e-3,
        "weight_decay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-8,
    }


GradientMarker = GradientOp | UpdateOp
"""An op that shows its operand `gradient` to be a parameter's gradient.

Its first result has the layout that the gradient is wanted in.
"""


def gradient_markers(block: Block) -> list[GradientMarker]:
    """Returns one marker for each gradient in a block.

    Format version 1 had no `optim.gradient`, so there the update serves as the marker.
    """
    return [op for op in block.ops if isinstance(op, GradientMarker) and marker_of(op) is op]


def marker_of(op: GradientMarker) -> GradientMarker:
    """Returns the `optim.gradient` that an update reads, or else the op itself."""
    producer = op.gradient.owner
    return producer if isinstance(op, UpdateOp) and isinstance(producer, GradientOp) else op


@declared_op
class FusedUpdateOp(CallSyntax, DeclaredOp):
    """Several updates of one rank that differ only in their tensors, and run as one kernel call.

        %p1', %p2' = optim.fused(%p1, %grad1, %p2, %grad2, %lr)
            {update = "sgd", width = 1, shared = ["lr"]}

    The `fuse` pass groups them. Each update has `width` results, and as operands its parameter, its
    gradient and its slots. The operands that all share come last, and `shared` names them. The
    other attributes are those of the updates.
    """

    name = "optim.fused"

    inputs = var_operand_def()
    updated = var_result_def(TENSOR)
    update = attr_def(StringAttr)
    width = attr_def(IntegerAttr)
    shared_names = attr_def(ArrayAttr[StringAttr], attr_name="shared")

    traits = traits_def(Pure())

    @classmethod
    def of(cls, updates: Sequence[UpdateOp]) -> FusedUpdateOp:
        first = updates[0]
        width = len(first.results)
        shared = first.hyperparameters | first.guards
        own = [value for update in updates for value in update.operands[: width + 1]]
        types = [type_ for update in updates for type_ in update.result_types]
        args = first.args | {
            "update": first.name.removeprefix("optim."),
            "width": width,
            "shared": list(shared),
        }
        return cls.build([*own, *shared.values()], types, **args)

    @property
    def update_type(self) -> type[SgdOp | AdamOp]:
        return AdamOp if self.arg("update") == "adam" else SgdOp

    @property
    def results_per_update(self) -> int:
        return self.arg("width")

    @property
    def first_shared(self) -> int:
        """The position of the first shared operand, which is the learning rate."""
        return len(self.operands) - len(self.arg("shared"))

    @property
    def rows(self) -> list[Sequence[SSAValue]]:
        """The parameter, the gradient and the slots of each update."""
        length = self.results_per_update + 1
        starts = range(0, self.first_shared, length)
        return [self._operands[start : start + length] for start in starts]

    @property
    def shared(self) -> dict[str, SSAValue]:
        """The operands that all updates share, by name."""
        return dict(zip(self.arg("shared"), self._operands[self.first_shared :], strict=True))

    def check(self) -> None:
        """Checks that the operands divide into updates, and that each is valid on its own."""
        if self.arg("update") not in ("sgd", "adam"):
            raise ShardirError('expected update = "sgd" or "adam"')
        width = self.results_per_update
        count, rest = divmod(len(self.results), width) if width > 0 else (0, 0)
        if not count or rest or self.first_shared != count * (width + 1):
            raise ShardirError(
                "expected width results and width + 1 operands for each update, "
                "then the shared ones"
            )
        for index, row in enumerate(self.rows):
            self._check_update(row, self.result_types[index * width : (index + 1) * width])

    def _check_update(self, row: Sequence[SSAValue], types: Sequence[Attribute]) -> None:
        update = self.update_type.build([*row, *self._operands[self.first_shared :]], types)
        try:
            update.check()
            names = tuple(update.hyperparameters | update.guards)
        finally:
            # The trial op is in no block, but its operands would still list it as a use.
            update.drop_all_references()
        if names != self.arg("shared"):
            raise ShardirError(
                f"the shared operands are {', '.join(names)}, and 'shared' must say so"
            )


Optim = Dialect("optim", [GradientOp, SgdOp, AdamOp, FusedUpdateOp])
