"""`dist.reshard`, the one op for any change of layout."""

from typing import Self

from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, result_def, traits_def
from xdsl.traits import Pure

from shardir.dialects.base import DeclaredOp, declared_op
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import (
    TENSOR,
    check_same_shape_and_dtype,
    open_layout_of,
    tensor_of,
    with_layout,
)
from shardir.dialects.syntax import Operand, ResultType
from shardir.support.errors import ShardirError


@declared_op
class ReshardOp(DeclaredOp):
    """Gives the same global value in the layout of its result: `%y = dist.reshard %x : type`.

    `lower-reshard` turns it into collectives.
    """

    name = "dist.reshard"

    input = operand_def(TENSOR)
    result = result_def(TENSOR)

    traits = traits_def(Pure())
    assembly_format = (
        "custom<Operand>($input, type($input)) attr-dict custom<ResultType>(type($result))"
    )
    custom_directives = (Operand, ResultType)

    @classmethod
    def of(cls, value: SSAValue, target: Layout) -> Self:
        return cls.create(operands=[value], result_types=[with_layout(value, target)])

    def check(self) -> None:
        check_same_shape_and_dtype(self.input, self.result)
        if not (tensor_of(self.result).layout or open_layout_of(self.result)):
            raise ShardirError("the result needs a layout")
