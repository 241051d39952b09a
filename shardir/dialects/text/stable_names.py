"""Names for values that stay the same from one print of a module to the next.

The printer numbers values in order, so one new op renames all after it, and a diff shows them all.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.module import functions_of


class StableNames:
    """Names the values of a module that passes are rewriting."""

    def __init__(self) -> None:
        self._by_function = defaultdict[str, _FunctionNames](_FunctionNames)

    def update(self, module: ModuleOp) -> Mapping[SSAValue, str]:
        """Returns a name for each value that `module` has now.

        A value keeps its name. A new one gets the name of the one whose place it has taken, or else
        one that no value of its function has had.
        """
        names: dict[SSAValue, str] = {}
        for name, function in functions_of(module).items():
            names |= self._by_function[name].update(function)
        return names


class _FunctionNames:
    """The names in one function, and what its ops were at the last print."""

    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}
        self._gone: dict[SSAValue, str] = {}
        """The names of the values that the last pass has erased, which others may take."""
        self._given: set[str] = set()
        self._counts = Counter[str]()
        self._arguments: list[SSAValue] = []
        self._operands: dict[Operation, tuple[SSAValue, ...]] = {}
        self._results: dict[Hashable, list[tuple[SSAValue, ...]]] = {}
        """By what an op computed, the results of each op that did."""

    def update(self, function: FuncOp) -> dict[SSAValue, str]:
        blocks = function.body.blocks
        arguments: list[SSAValue] = [argument for block in blocks for argument in block.args]
        ops = [op for block in blocks for op in block.ops]
        values = [*arguments, *(result for op in ops for result in op.results)]
        alive = set(values)
        self._gone = {value: name for value, name in self._names.items() if value not in alive}
        self._names = {value: name for value, name in self._names.items() if value in alive}

        self._inherit(arguments, self._arguments)
        for op in ops:
            if op in self._operands:
                self._inherit(list(op.operands), self._operands[op], within=alive)
        self._name_in_order(arguments, ops)

        self._arguments = arguments
        self._operands = {op: tuple(op.operands) for op in ops}
        self._results = defaultdict(list)
        for op in ops:
            self._results[self._computation(op)].append(tuple(op.results))
        return self._names

    def _name_in_order(self, arguments: list[SSAValue], ops: list[Operation]) -> None:
        """Names the rest. A copy of an op that is gone counts as that op."""
        self._name_anew(arguments)
        for op in ops:
            if any(result not in self._names for result in op.results):
                for old in self._results.get(self._computation(op), ()):
                    self._inherit(list(op.results), old)
                self._name_anew(list(op.results))

    def _computation(self, op: Operation) -> Hashable:
        return op.name, tuple(self._names.get(operand) for operand in op.operands)

    def _inherit(
        self,
        values: list[SSAValue],
        earlier: list[SSAValue] | tuple[SSAValue, ...],
        within: set[SSAValue] | None = None,
    ) -> None:
        """Gives each of `values` that has no name that of its counterpart, if that is gone."""
        for value, old in zip(values, earlier, strict=False):
            is_new = value not in self._names and (within is None or value in within)
            if is_new and old in self._gone and value.name_hint in (None, old.name_hint):
                self._names[value] = self._gone.pop(old)

    def _name_anew(self, values: list[SSAValue]) -> None:
        for value in values:
            hint = value.name_hint or ""
            while value not in self._names:
                count = self._counts[hint]
                self._counts[hint] += 1
                name = str(count) if not hint else f"{hint}_{count}" if count else hint
                if name not in self._given:
                    self._given.add(name)
                    self._names[value] = name
