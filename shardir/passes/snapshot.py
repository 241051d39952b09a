"""Telling what a pass has changed, at a small part of the cost of verifying or printing."""

from collections.abc import Set

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation


class Snapshot:
    """Refers to all that each op of a module consists of, as it is now."""

    def __init__(self, module: ModuleOp) -> None:
        self._parts = {op: _parts_of(op) for op in module.walk()}

    @property
    def ops(self) -> Set[Operation]:
        return self._parts.keys()

    def is_same_as(self, earlier: "Snapshot") -> bool:
        """Returns whether both have the same ops, unchanged and in the same order."""
        return self._parts == earlier._parts and list(self._parts) == list(earlier._parts)

    def changed_since(self, earlier: "Snapshot") -> list[Operation]:
        """Returns the ops that are new, or have other operands, types or attributes."""
        return [op for op, parts in self._parts.items() if parts != earlier._parts.get(op)]


def _parts_of(op: Operation) -> tuple[object, ...]:
    values = [*op._operands, *op.results]
    for region in op.regions:
        values += [argument for block in region.blocks for argument in block.args]
    types = [value._type for value in values]
    return id(op.parent), values, types, dict(op.attributes), dict(op.properties)
