"""Models the allocator during one run of one function.

As in torch, a buffer lives until the last use of any view of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.dist.types import is_tensor
from shardir.passes.cost.programs import largest_bytes, largest_shape
from shardir.passes.cost.strides import Strides, dense_strides, is_contiguous

KINDS = ("parameters", "buffers", "masters", "optimizer", "gradients", "activations", "gathered")
"""What memory can be for, as a report names it. The constants below are indices into it."""
PARAMETERS, BUFFERS, MASTERS, OPTIMIZER, GRADIENTS, ACTIVATIONS, GATHERED = range(len(KINDS))

Usage = tuple[int, ...]
"""Bytes, for each of `KINDS`."""


@dataclass(eq=False)
class Allocation:
    """One buffer, which several values may view."""

    bytes: int = 0
    """0 for memory that outlives the function: state, and what its caller still needs."""
    kind: int = ACTIVATIONS
    last_use: int = -1
    """The position of the op after which it is freed."""


class BufferView(NamedTuple):
    """How a value lies in its buffer."""

    allocation: Allocation
    strides: Strides
    dense: bool = True
    """Whether it covers the allocation, each element once."""


class Heap:
    """The buffers that are alive while a block's ops run, one after another.

    For each op, allocate what it needs, `bind` its results, read `live`, and `advance`.
    """

    def __init__(self, block: Block, gradients: set[SSAValue]) -> None:
        self.positions = {op: index for index, op in enumerate(block.ops)}
        self.gradients = gradients
        self.position = 0
        """The index of the current op."""
        self.live = [0] * len(KINDS)
        """The bytes of each kind gained since the start. Freeing an argument makes it negative."""
        self.copied = 0
        """The bytes that the current op copies, beside its kernel's own work."""
        self._views: dict[SSAValue, BufferView] = {}
        self._coming = defaultdict[int, list[Allocation]](list)
        self._expiring = defaultdict[int, list[Allocation]](list)

    def __getitem__(self, value: SSAValue) -> BufferView:
        return self._views[value]

    def bind(self, values: Sequence[SSAValue], views: Sequence[BufferView]) -> None:
        """Records where values lie, and keeps their buffers until their last uses."""
        for value, view in zip(values, views, strict=True):
            self._views[value] = view
            self.keep(view.allocation, self.last_use(value))

    def last_use(self, value: SSAValue) -> int:
        return max((self.positions[use.operation] for use in value.uses), default=self.position)

    def keep(self, allocation: Allocation, until: int) -> None:
        """Keeps a buffer alive at least until the op at position `until` has run."""
        if until > allocation.last_use:
            allocation.last_use = until
            self._expiring[until].append(allocation)

    def advance(self) -> None:
        """Frees what the current op was the last to use, and goes on to the next."""
        for allocation in self._expiring.pop(self.position, ()):
            if allocation.last_use == self.position:
                self.live[allocation.kind] -= allocation.bytes
        self.position = self.position + 1
        self.copied = 0
        for allocation in self._coming.pop(self.position, ()):
            self.live[allocation.kind] += allocation.bytes

    def allocate(self, size: int, kind: int = ACTIVATIONS, *, is_copy: bool = False) -> Allocation:
        """Returns a new buffer, which lives during the current op unless it is bound or kept."""
        allocation = Allocation(size, kind)
        self.live[kind] += size
        if is_copy:
            self.copied += size
        self.keep(allocation, self.position)
        return allocation

    def allocate_at(self, position: int, size: int, kind: int) -> Allocation:
        """Returns a buffer that exists from the op at `position` on: this one or a later one."""
        if position == self.position:
            return self.allocate(size, kind)
        allocation = Allocation(size, kind)
        self._coming[position].append(allocation)
        return allocation

    def new(
        self, value: SSAValue, order: Sequence[int] | None = None, *, is_copy: bool = False
    ) -> BufferView:
        """Allocates a buffer for a value, with its dims in `order`."""
        allocation = self.allocate(largest_bytes(value), self.kind_of(value), is_copy=is_copy)
        return BufferView(allocation, dense_strides(largest_shape(value), order))

    def kind_of(self, value: SSAValue) -> int:
        return GRADIENTS if value in self.gradients else ACTIVATIONS

    def is_contiguous(self, value: SSAValue) -> bool:
        return is_contiguous(largest_shape(value), self[value].strides)

    def contiguous(self, value: SSAValue) -> BufferView:
        """Returns the value if it is contiguous, and else a copy that is."""
        return self[value] if self.is_contiguous(value) else self.new(value, is_copy=True)

    def can_overwrite(self, op: Operation, value: SSAValue) -> bool:
        """Returns whether an operand is a dense intermediate that nothing else will read."""
        allocation, _, dense = self[value]
        is_spare = dense and allocation.bytes > 0 and allocation.last_use == self.position
        if not is_spare:
            return False
        sharing = [other for other in op.operands if self[other].allocation is allocation]
        return len(sharing) == 1

    def take(self, op: Operation, value: SSAValue) -> BufferView:
        """Returns an operand in contiguous memory that the op may overwrite, copying if needed."""
        if self.can_overwrite(op, value):
            return self.contiguous(value)
        return self.new(value, is_copy=True)


def lasting(value: SSAValue) -> BufferView:
    """Returns the view for a value whose memory is counted elsewhere, as a state's is."""
    return BufferView(Allocation(), dense_strides(largest_shape(value)) if is_tensor(value) else ())
