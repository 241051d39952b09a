"""`dist.reshard`, and the steps that it lowers to.

Each of these ops keeps the value and changes only its layout, so its two types say all that it does.
"""

from __future__ import annotations

from typing import Self

from xdsl.ir import SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from shardir.dialects.base import Op, read_operand, read_types
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import tensor_of, with_layout
from shardir.errors import ShardirError


class LayoutChange(Op):
    """An op spelled `%y = dist.reshard %x : type`."""

    @classmethod
    def of(cls, value: SSAValue, target: Layout, **args: object) -> Self:
        return cls.build([value], [with_layout(value, target)], **args)

    def check(self) -> None:
        self.expect(operands=1, results=1)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand, attributes = read_operand(parser), parser.parse_optional_attr_dict()
        return cls.create(operands=[operand], result_types=read_types(parser), attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.operands[0])
        self.print_tail(printer)


class ReshardOp(LayoutChange):
    """Any layout to any layout."""

    name = "dist.reshard"
    traits = traits_def(Pure())

    def check(self) -> None:
        super().check()
        if tensor_of(self.operands[0])[:2] != tensor_of(self.results[0])[:2]:
            raise ShardirError(
                f"the shape and dtype must stay, but {self.operands[0].type} becomes {self.results[0].type}"
            )
        if tensor_of(self.results[0]).layout is None:
            raise ShardirError("the result needs a layout")
