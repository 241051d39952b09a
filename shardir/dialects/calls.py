"""`dist.yield` and `dist.seed`, with which a program pauses between forward and backward.

A program that is one call of a model inside the user's own loop runs in two halves. It yields the
model's outputs, and goes on when the loop calls `backward()`:

    dist.yield(%loss, %logits)
    %seed = dist.seed(%loss) {index = 0} : tensor<f32>
    ...
    func.return %gradients
"""

from __future__ import annotations

from dataclasses import replace

from xdsl.dialects.builtin import IntegerAttr
from xdsl.dialects.func import FuncOp
from xdsl.irdl import attr_def, operand_def, opt_attr_def, result_def, traits_def, var_operand_def
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.dist.types import TENSOR, check_same_shape_and_dtype
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.support.errors import ShardirError


@declared_op
class YieldOp(CallSyntax, DeclaredOp):
    """Hands values to the caller, and waits.

    All state has been written by then, and no collective is in flight.
    """

    name = "dist.yield"

    outputs = var_operand_def(TENSOR)
    layouts = opt_attr_def(LAYOUTS.constraint)

    traits = traits_def(MemoryWriteEffect())


@declared_op
class SeedOp(RuledOp, CallSyntax, DeclaredOp):
    """The gradient of a yielded value, which the caller gives when it resumes the program.

    It is item `index` of what the caller gives. The operand's elements are not read. The operand is
    there so that the gradient is split as the value is.
    """

    name = "dist.seed"

    output = operand_def(TENSOR)
    result = result_def(TENSOR)
    index = attr_def(IntegerAttr)

    traits = traits_def(MemoryReadEffect())

    @property
    def signature(self) -> Signature:
        # Without `index`, the seeds of like tensors share one rule.
        return replace(super().signature, args={})

    def make_rule(self, signature: Signature) -> Rule:
        return signature.rule("...->...")

    def check(self) -> None:
        check_same_shape_and_dtype(self.output, self.result)
        earlier = self.prev_op
        while earlier is not None and not isinstance(earlier, YieldOp):
            earlier = earlier.prev_op
        if earlier is None and self.parent is not None:
            raise ShardirError("a gradient arrives only after dist.yield")


def yield_of(function: FuncOp) -> YieldOp | None:
    """Returns the `dist.yield` at which a function pauses, or None if it runs through."""
    return next((op for op in function.body.block.ops if isinstance(op, YieldOp)), None)


def seeds_of(function: FuncOp) -> dict[int, SeedOp]:
    """Returns a function's `dist.seed` ops by their `index`."""
    return {op.index.value.data: op for op in function.body.block.ops if isinstance(op, SeedOp)}
