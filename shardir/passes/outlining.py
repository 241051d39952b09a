"""Outlining: moving ops into a function of their own, which a loop or a call then runs."""

from collections.abc import Container, Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue

from shardir.dialects.builder import Builder, copy_of


class Outliner:
    """Builds a private function from copies of ops, which must be given in program order.

    A value that they read from elsewhere becomes an argument. If one of the `rematerialized` ops
    makes it, the function gets its own copy of that op instead. The original ops are left as they
    are, for the caller to replace:

        outliner = Outliner()
        for op in ops:
            outliner.copy(op)
        function = outliner.finish("block0", results)
        call = CallOp("block0", outliner.inputs, [result.type for result in results])
    """

    def __init__(self, rematerialized: Container[Operation] = ()) -> None:
        self.inputs: list[SSAValue] = []
        """The original value behind each argument, which a call must pass."""
        self._rematerialized = rematerialized
        self._block = Block()
        self._copies: dict[SSAValue, SSAValue] = {}

    def has(self, original: SSAValue) -> bool:
        """Returns whether the function already has a value that stands for `original`."""
        return original in self._copies

    def value(self, original: SSAValue) -> SSAValue:
        """Returns what stands for `original` in the function, adding it if nothing does yet."""
        if original not in self._copies:
            if isinstance(original, OpResult) and original.op in self._rematerialized:
                self.copy(original.op)
            else:
                self._copies[original] = self.add_argument(original, original.type)
        return self._copies[original]

    def add_argument(self, original: SSAValue, type_: Attribute) -> SSAValue:
        """Adds an argument through which the function gets `original`, or a part of it."""
        argument = self._block.insert_arg(type_, len(self.inputs))
        argument.name_hint = original.name_hint
        self.inputs.append(original)
        return argument

    def copy(self, op: Operation) -> None:
        """Appends a copy of `op`."""
        operands = [self.value(operand) for operand in op.operands]
        self.append(copy_of(op, operands), op.results, like=op)

    def append(
        self, op: Operation, originals: Sequence[SSAValue], like: Operation | None = None
    ) -> None:
        """Appends a new op, whose results stand for `originals`. It gets the origin of `like`."""
        Builder(self._block, like).insert(op)
        for original, result in zip(originals, op.results, strict=True):
            result.name_hint = original.name_hint
            self._copies[original] = result

    def finish(self, name: str, results: Sequence[SSAValue]) -> FuncOp:
        """Returns the function, which returns what stands for `results`."""
        self._block.add_op(ReturnOp(*map(self.value, results)))
        return private_function(name, self._block)


def private_function(name: str, body: Block) -> FuncOp:
    """Wraps a block that ends in a return as a function that only the program itself calls."""
    assert isinstance(body.last_op, ReturnOp)
    return FuncOp(name, (body.arg_types, body.last_op.operand_types), Region(body), "private")
