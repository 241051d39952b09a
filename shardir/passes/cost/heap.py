"""The buffers of one run of one function. A buffer lives until the last use of any view of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.dist.types import is_tensor
from shardir.passes.cost.programs import largest_bytes, largest_shape
from shardir.passes.cost.strides import Sizes, dense_strides, is_contiguous

KINDS = ("parameters", "buffers", "masters", "optimizer", "gradients", "activations", "gathered")
PARAMETERS, BUFFERS, MASTERS, OPTIMIZER, GRADIENTS, ACTIVATIONS, GATHERED = range(len(KINDS))

Usage = tuple[int, ...]
"""Bytes, for each of `KINDS`."""


@dataclass(eq=False)
class Allocation:
    bytes: int = 0
    """None are counted for memory that outlives the function: state, and what its caller still needs."""
    kind: int = ACTIVATIONS
    last_use: int = -1


class Storage(NamedTuple):
    """Where a value lies."""

    allocation: Allocation
    strides: Sizes
    dense: bool = True
    """It covers the allocation, each element once."""


class Heap:
    def __init__(self, block: Block, gradients: set[SSAValue]) -> None:
        self.positions = {op: index for index, op in enumerate(block.ops)}
        self.gradients = gradients
        self.position = 0
        self.live = [0] * len(KINDS)
        """Since the function began, so freeing an argument makes it negative."""
        self.copied = 0
        """The bytes that the current op copies, beside its kernel's own work."""
        self._storages: dict[SSAValue, Storage] = {}
        self._coming = defaultdict[int, list[Allocation]](list)
        self._expiring = defaultdict[int, list[Allocation]](list)

    def __getitem__(self, value: SSAValue) -> Storage:
        return self._storages[value]

    def bind(self, values: Sequence[SSAValue], storages: Sequence[Storage]) -> None:
        for value, storage in zip(values, storages, strict=True):
            self._storages[value] = storage
            self.keep(storage.allocation, self.last_use(value))

    def last_use(self, value: SSAValue) -> int:
        return max((self.positions[use.operation] for use in value.uses), default=self.position)

    def keep(self, allocation: Allocation, until: int) -> None:
        if until > allocation.last_use:
            allocation.last_use = until
            self._expiring[until].append(allocation)

    def advance(self) -> None:
        """Frees what the current op was the last to use, and goes on to the next."""
        for allocation in self._expiring.pop(self.position, ()):
            if allocation.last_use == self.position:
                self.live[allocation.kind] -= allocation.bytes
        self.position, self.copied = self.position + 1, 0
        for allocation in self._coming.pop(self.position, ()):
            self.live[allocation.kind] += allocation.bytes

    def allocate(self, size: int, kind: int = ACTIVATIONS, *, is_copy: bool = False) -> Allocation:
        """It lives during the current op, and longer if it is bound or kept."""
        allocation = Allocation(size, kind)
        self.live[kind] += size
        self.copied += size * is_copy
        self.keep(allocation, self.position)
        return allocation

    def allocate_at(self, position: int, size: int, kind: int) -> Allocation:
        """For memory that this op or a later one takes."""
        if position == self.position:
            return self.allocate(size, kind)
        self._coming[position].append(allocation := Allocation(size, kind))
        return allocation

    def new(self, value: SSAValue, order: Sequence[int] | None = None, *, is_copy: bool = False) -> Storage:
        allocation = self.allocate(largest_bytes(value), self.kind_of(value), is_copy=is_copy)
        return Storage(allocation, dense_strides(largest_shape(value), order))

    def kind_of(self, value: SSAValue) -> int:
        return GRADIENTS if value in self.gradients else ACTIVATIONS

    def is_contiguous(self, value: SSAValue) -> bool:
        return is_contiguous(largest_shape(value), self[value].strides)

    def contiguous(self, value: SSAValue) -> Storage:
        return self[value] if self.is_contiguous(value) else self.new(value, is_copy=True)

    def can_overwrite(self, op: Operation, value: SSAValue) -> bool:
        """Whether an operand is a dense intermediate that nothing else will read."""
        allocation, _, dense = self[value]
        is_spare = dense and allocation.bytes > 0 and allocation.last_use == self.position
        return is_spare and sum(self[other].allocation is allocation for other in op.operands) == 1

    def take(self, op: Operation, value: SSAValue) -> Storage:
        """An operand in contiguous memory that the op may overwrite."""
        return self.contiguous(value) if self.can_overwrite(op, value) else self.new(value, is_copy=True)


def lasting(value: SSAValue) -> Storage:
    """For a value in memory that is counted elsewhere."""
    return Storage(Allocation(), dense_strides(largest_shape(value)) if is_tensor(value) else ())
