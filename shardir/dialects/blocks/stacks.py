"""The ops of a folded program, in which the ops of one block stand for a run of like ones.

    dist.stack @s {repeats = [["layers.1"], ["layers.2"], ["layers.3"]]}

    dist.loop_begin() {stack = @s}
    %x = dist.carry_in(%first) {stack = @s, slot = 0} : tensor<8x4xf32>
    %w = dist.load @layers.1.weight
    %y = aten.mm(%x, %w) : tensor<8x4xf32>
    dist.carry_out(%y) {stack = @s, slot = 0}
    dist.loop_end() {stack = @s}
    %last = dist.collect(%y) {stack = @s, repeats = [2]} : tensor<8x4xf32>

The loops are markers and not regions, so a pass sees one block of ops, as in any other program.
`%y` has one value for each repeat, and a later loop that reads it gets that of its own repeat.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    attr_def,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, MemoryWriteEffect, Pure

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.base import CallSyntax, DeclaredOp, declared_op
from shardir.dialects.blocks.renaming import Renaming, is_within
from shardir.dialects.constraints import Expect, flag, instance_of, integer, list_of, text
from shardir.dialects.dist.types import TENSOR, check_same_shape_and_dtype
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.syntax import print_attrs_and_types
from shardir.support.errors import ShardirError


def _lists_blocks(attr: Attribute) -> bool:
    names = list_of(StringAttr, "").accepts
    return isinstance(attr, ArrayAttr) and all(map(names, attr))


@declared_op
class StackOp(DeclaredOp):
    """Declares a run of like blocks. The program has the ops and the states of the first repeat.

    A repeat has several blocks where kinds of layer alternate.
    """

    name = "dist.stack"

    sym_name = attr_def(text("sym_name"))
    repeats_attr = attr_def(
        Expect("a list of lists of modules for 'repeats'", _lists_blocks), attr_name="repeats"
    )

    traits = traits_def(HasParent(ModuleOp))

    @property
    def symbol(self) -> str:
        return self.sym_name.data

    @property
    def repeats(self) -> tuple[tuple[str, ...], ...]:
        """The names of the blocks in each repeat."""
        attr, repeats = getattr(self, "_cached", (None, ()))
        if attr is not self.repeats_attr:
            repeats = self.arg("repeats")
            self._cached = self.repeats_attr, repeats
        return repeats

    @property
    def count(self) -> int:
        """The number of repeats."""
        return len(self.repeats)

    def owns(self, name: str) -> bool:
        """Returns whether a state or a module is of the first repeat, and so stands for several."""
        return any(is_within(name, block) for block in self.repeats[0])

    def renaming(self, repeat: int, sites: int = 0) -> Renaming:
        """Returns what turns the first repeat into another, if each has this many `sites`."""
        return Renaming(self.repeats[0], self.repeats[repeat], repeat * sites)

    def check(self) -> None:
        blocks = [block for repeat in self.repeats for block in repeat]
        if not blocks or len(set(map(len, self.repeats))) > 1 or len(set(blocks)) < len(blocks):
            raise ShardirError("expected repeats of equally many blocks, with no block twice")

    @classmethod
    def parse(cls, parser: Parser) -> "StackOp":
        name = parser.parse_symbol_name()
        return cls.create(attributes={"sym_name": name} | parser.parse_optional_attr_dict())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.symbol)
        print_attrs_and_types(printer, self, printed=("sym_name",))


class StackMarker(CallSyntax, DeclaredOp):
    """An op that ties the ops of one repeat to the other repeats, or to the rest of the program."""

    stack_attr = attr_def(instance_of(SymbolRefAttr, "a stack, such as @s"), attr_name="stack")
    layouts = opt_attr_def(LAYOUTS.constraint)

    @property
    def stack(self) -> str:
        return self.stack_attr.root_reference.data


@declared_op
class LoopBeginOp(StackMarker):
    """Begins ops that run for each repeat in turn: from the last to the first if `reversed`.

    `sites = [first, count]` are the sites of the first repeat's random ops in this function. Each
    later repeat has the next `count`.
    """

    name = "dist.loop_begin"

    reversed_attr = opt_attr_def(flag("reversed"), attr_name="reversed")
    sites_attr = opt_attr_def(list_of(IntegerAttr, "[first, count]"), attr_name="sites")

    traits = traits_def(MemoryWriteEffect())

    @property
    def sites(self) -> range:
        first, count = self.arg("sites", (0, 0))
        return range(first, first + count)

    def check(self) -> None:
        if len(self.arg("sites", (0, 0))) != 2:
            raise ShardirError("expected [first, count] for 'sites'")


@declared_op
class LoopEndOp(StackMarker):
    """Ends what a `dist.loop_begin` has begun."""

    name = "dist.loop_end"

    traits = traits_def(MemoryWriteEffect())

    @property
    def ops_before(self) -> list[Operation]:
        """The loop's ops, from the last to the first."""
        ops: list[Operation] = []
        op = self.prev_op
        while op is not None and not isinstance(op, LoopBeginOp):
            ops.append(op)
            op = op.prev_op
        return ops


class Relay(RuledOp, StackMarker):
    """A marker that hands values on as they are, in their layouts too."""

    @property
    def signature(self) -> Signature:
        return replace(super().signature, args={})

    def make_rule(self, signature: Signature) -> Rule:
        dims = list(range(len(signature.inputs[0])))
        labels = [dims] * len(signature.inputs), [dims] * len(signature.outputs)
        return signature.rule(labels, linear="all")

    def check(self) -> None:
        if not self.operands or not self.results:
            raise ShardirError("expected an operand and a result")
        for value in (*self.operands, *self.results):
            check_same_shape_and_dtype(self.operands[0], value)


@declared_op
class CarryInOp(Relay):
    """Gives what the repeat before has carried out in this `slot`, or at first its operand."""

    name = "dist.carry_in"

    first = operand_def(TENSOR)
    result = result_def(TENSOR)
    slot = attr_def(integer("slot"))

    traits = traits_def(MemoryWriteEffect())


@declared_op
class CarryOutOp(StackMarker):
    """Hands a value to the next repeat. It must have the layout of that `dist.carry_in`'s result."""

    name = "dist.carry_out"

    value = operand_def(TENSOR)
    slot = attr_def(integer("slot"))

    traits = traits_def(MemoryWriteEffect())

    @property
    def carry_in(self) -> CarryInOp:
        """The op of the same loop that receives the value."""
        op = self.prev_op
        while op is not None and not isinstance(op, LoopBeginOp):
            if isinstance(op, CarryInOp) and op.slot == self.slot:
                return op
            op = op.prev_op
        raise ShardirError("its loop has no dist.carry_in with this slot before it")

    @property
    def collected(self) -> list[SSAValue]:
        """The results through which the rest of the program reads this value."""
        users = (use.operation for use in self.value.uses)
        return [result for op in users if isinstance(op, CollectOp) for result in op.results]

    def check(self) -> None:
        if self.parent is not None:
            check_same_shape_and_dtype(self.value, self.carry_in.result)


@declared_op
class DealOp(Relay):
    """Gives each repeat its own one of the operands, as each layer has its own cached keys."""

    name = "dist.deal"

    values = var_operand_def(TENSOR)
    result = result_def(TENSOR)

    traits = traits_def(Pure())


@declared_op
class CollectOp(Relay):
    """Gives the values that its operand has in the listed `repeats`, once their loop has ended."""

    name = "dist.collect"

    value = operand_def(TENSOR)
    values = var_result_def(TENSOR)
    repeats_attr = attr_def(list_of(IntegerAttr, "a list for 'repeats'"), attr_name="repeats")

    traits = traits_def(Pure())

    @property
    def repeats(self) -> tuple[int, ...]:
        return self.arg("repeats")

    def check(self) -> None:
        super().check()
        if len(self.repeats) != len(self.results):
            raise ShardirError("expected a result for each of 'repeats'")


@declared_op
class PlaceOp(CallSyntax, DeclaredOp):
    """In one rank's program, says when the ops up to the next `dist.place` run.

    They run for each repeat of the stack `repeats`, or else once. With `loop`, they do so in the
    turns of the function's loop of that number, `lag` turns late, and in the order of their `time`.
    """

    name = "dist.place"

    repeats = opt_attr_def(text("repeats"))
    loop = opt_attr_def(integer("loop"))
    lag = opt_attr_def(integer("lag"))
    time = opt_attr_def(integer("time"))

    traits = traits_def(MemoryWriteEffect())


STACK_OPS = (StackOp, LoopBeginOp, LoopEndOp, CarryInOp, CarryOutOp, DealOp, CollectOp, PlaceOp)


def declare_stack(module: ModuleOp, repeats: Sequence[Sequence[str]]) -> StackOp:
    """Adds a stack before the module's functions, under a name that is free."""
    taken = stacks_of(module)
    name = next(free for number in count() if (free := f"stack{number}") not in taken)
    stack = StackOp.build([], [], sym_name=name, repeats=repeats)
    first_function = next(op for op in module.ops if isinstance(op, FuncOp))
    module.body.block.insert_op_before(stack, first_function)
    return stack


def stacks_of(module: ModuleOp) -> dict[str, StackOp]:
    """Returns a module's stacks by name. Only a folded program has some."""
    return {op.symbol: op for op in module.ops if type(op) is StackOp}
