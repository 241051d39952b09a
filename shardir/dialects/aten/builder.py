"""The builder that emits `aten` ops, for expansions and local lowerings."""

from collections.abc import Sequence
from typing import TypeVar

from xdsl.ir import Attribute, Block, Operation, SSAValue

from shardir.dialects.aten.labels import broadcast
from shardir.dialects.aten.op import OPS
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.origin import ORIGIN
from shardir.dialects.dist.types import tensor_of, tensor_type

OpT = TypeVar("OpT", bound=Operation)


class AtenBuilder:
    """Emits ops before an op, or at the end of a block.

    The new ops take their origin from `like`, or else from the op that they are put before.
    """

    def __init__(self, at: Operation | Block, like: Operation | None = None) -> None:
        self.at = at
        self.like = like or (at if isinstance(at, Operation) else None)
        self.emitted: list[Operation] = []

    def insert(self, op: OpT) -> OpT:
        """Puts an op that is in no block yet at the builder's place, and returns it."""
        if self.like is not None:
            op.location = self.like.location
            if ORIGIN in self.like.attributes:
                op.attributes.setdefault(ORIGIN, self.like.attributes[ORIGIN])
        if isinstance(self.at, Block):
            self.at.add_op(op)
        else:
            assert self.at.parent is not None
            self.at.parent.insert_op_before(op, self.at)
        self.emitted.append(op)
        return op

    def op(
        self, name: str, operands: Sequence[SSAValue], types: Sequence[Attribute], /, **args: object
    ) -> Sequence[SSAValue]:
        """Emits any `aten` op, given its result types, and returns its results."""
        return self.insert(OPS[name].build(operands, types, **args)).results

    def aten(
        self,
        name: str,
        /,
        *operands: SSAValue,
        shape: Shape | None = None,
        dtype: str | None = None,
        **args: object,
    ) -> SSAValue:
        """Emits an `aten` op with one result, and returns that.

        By default the result has the operands' broadcast shape, and the last operand's dtype.
        """
        if shape is None:
            shape = broadcast(*(tensor_of(operand).shape for operand in operands))
        type_ = tensor_type(tuple(shape), dtype or tensor_of(operands[-1]).dtype)
        return self.op(name, operands, [type_], **args)[0]

    def masked_fill(self, tensor: SSAValue, mask: SSAValue, value: float) -> SSAValue:
        """Emits `tensor` with `value` wherever `mask` is true."""
        return self.aten("masked_fill", tensor, mask, dtype=tensor_of(tensor).dtype, value=value)
