"""Calls and branches, as MLIR spells them: `func.call`, and `scf.if` on a `tensor.extract`.

    %c = tensor.extract %is_large[] : tensor<i1>
    %y = scf.if %c -> (tensor<8xf32>) {
      %half = func.call @halve(%x) : (tensor<8xf32>) -> tensor<8xf32>
      scf.yield %half : tensor<8xf32>
    } else {
      scf.yield %x : tensor<8xf32>
    }

The types on the two sides of a call or a yield must agree in shape and dtype. Their layouts may
differ. The pass `inline` removes all of these ops.
"""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr, i1
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Dialect
from xdsl.irdl import operand_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from shardir.dialects.base import DeclaredOp, declared_op
from shardir.dialects.blocks.calls import check_block_call
from shardir.dialects.dist.schedule import ScheduleOp, is_in_loop
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.dist.types import TENSOR, Tensor, is_tensor, tensor_of
from shardir.dialects.module import body_ops
from shardir.support.errors import ShardirError


@declared_op
class ExtractOp(DeclaredOp):
    """Reads the truth value of a tensor with no dims, which all ranks share.

    It is MLIR's op of that name, but also takes a tensor with a layout.
    """

    name = "tensor.extract"

    tensor = operand_def(TENSOR)
    result = result_def(i1)

    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand = parser.parse_unresolved_operand()
        parser.parse_punctuation("[")
        parser.parse_punctuation("]", ", since a condition has no dims")
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        tensor = parser.resolve_operand(operand, parser.parse_type())
        return cls.create(operands=[tensor], result_types=[i1], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.tensor)
        printer.print_string("[]")
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.tensor.type)

    def check(self) -> None:
        if not tensor_of(self.tensor).matches(Tensor((), "i1")):
            raise ShardirError(f"a condition is a tensor<i1>, not {self.tensor.type}")


CONTROL_FLOW = (Dialect("scf", [scf.IfOp, scf.YieldOp]), Dialect("tensor", [ExtractOp]))


def callee_of(call: CallOp) -> FuncOp:
    """Returns the function that a call names."""
    module = call.get_toplevel_object()
    ops = reversed(module.ops) if isinstance(module, ModuleOp) else ()  # the states come first
    name = call.callee.string_value()
    callee = next((op for op in ops if type(op) is FuncOp and op.sym_name.data == name), None)
    if callee is None:
        raise ShardirError(f"the program has no function {call.callee}")
    return callee


def check_call(call: CallOp) -> None:
    """Refuses a call whose operands or results differ from its callee's in more than layouts."""
    check_block_call(call, callee_of(call))
    signature = callee_of(call).function_type
    if not has_exact_types(call) and _is_in_loop_body(call):
        raise ShardirError(f"in a loop's body, a call must have the very types of {call.callee}")
    _check_alike(f"{call.callee} takes", signature.inputs.data, "the call has", call.operand_types)
    _check_alike(f"{call.callee} gives", signature.outputs.data, "the call has", call.result_types)


def has_exact_types(call: CallOp) -> bool:
    """Returns whether a call's types are its callee's, in their layouts too."""
    signature = callee_of(call).function_type
    return (signature.inputs.data, signature.outputs.data) == (
        call.operand_types,
        call.result_types,
    )


def loop_bodies(module: ModuleOp) -> set[str]:
    """Returns the functions that loops name as their bodies. Their calls stay until `localize`."""
    loops = (op for op in body_ops(module) if isinstance(op, ScheduleOp | TilesOp))
    attributes = (attr for op in loops for attr in op.attributes.values())
    return {attr.string_value() for attr in attributes if isinstance(attr, SymbolRefAttr)}


def check_branches(op: scf.IfOp) -> None:
    """Refuses an `scf.if` unless each of two branches yields a tensor for each result."""
    if op.cond.type != i1:
        raise ShardirError(f"the condition must be an i1 from tensor.extract, not {op.cond.type}")
    if not op.results or not all(map(is_tensor, op.results)):
        raise ShardirError("expected results, which must be tensors")
    for region in op.regions:
        end = region.block.last_op if len(region.blocks) == 1 else None
        if not isinstance(end, scf.YieldOp) or region.block.args:
            raise ShardirError("expected two branches, each one block that ends in scf.yield")
        _check_alike("it gives", op.result_types, "a branch yields", end.operand_types)


def _is_in_loop_body(call: CallOp) -> bool:
    function = call.parent_op()
    module = call.get_toplevel_object()
    if not isinstance(function, FuncOp) or not isinstance(module, ModuleOp):
        return False
    return is_in_loop(function) and function.sym_name.data in loop_bodies(module)


def _check_alike(
    expects: str, expected: Sequence[Attribute], has: str, given: Sequence[Attribute]
) -> None:
    if len(expected) != len(given) or not all(map(_are_alike, expected, given)):
        raise ShardirError(f"{expects} ({_listed(expected)}), but {has} ({_listed(given)})")


def _are_alike(left: Attribute, right: Attribute) -> bool:
    if is_tensor(left) and is_tensor(right):
        return tensor_of(left).matches(tensor_of(right))
    return left == right


def _listed(types: Sequence[Attribute]) -> str:
    return ", ".join(map(str, types))
