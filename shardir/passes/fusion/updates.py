"""Joins neighbouring optimizer updates into one `optim.fused` op.

This gathers ops from a whole stretch of the block and moves others, so it is a scan and not a
rewrite pattern.
"""

from dataclasses import dataclass, field

from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.optim import FusedUpdateOp, UpdateOp

MAX_CAST_BYTES = 1 << 28
"""Narrow gradients are widened for the kernel, at most this much at a time."""


def fuse_updates(block: Block) -> None:
    """Fuses each stretch of a block's updates, in groups that one kernel can run.

    It never moves an op past a collective or into another phase: that order was chosen for all
    ranks together.
    """
    pending = _Pending()
    for op in list(block.ops):
        if isinstance(op, UpdateOp):
            if pending.feeds(op) or pending.cast_bytes > MAX_CAST_BYTES:
                pending.emit_before(op)
                pending = _Pending()
            pending.add_update(op)
        elif pending.ops and not _is_movable(op):
            pending.emit_before(op)
            pending = _Pending()
        elif pending.ops and pending.feeds(op):
            pending.add_user(op)


@dataclass
class _Pending:
    """Updates that wait to be fused, and the ops that must come after them."""

    groups: dict[object, list[UpdateOp]] = field(default_factory=dict)
    users: list[Operation] = field(default_factory=list)
    ops: set[Operation] = field(default_factory=set)
    cast_bytes: int = 0

    def feeds(self, op: Operation) -> bool:
        """Returns whether an op reads what the waiting ops make."""
        return any(operand.owner in self.ops for operand in op.operands)

    def add_update(self, op: UpdateOp) -> None:
        self.groups.setdefault(_kind(op), []).append(op)
        self.ops.add(op)
        if tensor_of(op.parameter).dtype != tensor_of(op.gradient).dtype:
            self.cast_bytes += tensor_of(op.parameter).bytes

    def add_user(self, op: Operation) -> None:
        self.users.append(op)
        self.ops.add(op)

    def emit_before(self, end: Operation) -> None:
        """Emits one fused op for each group, and moves the users to after them."""
        for group in self.groups.values():
            fused = Builder(end, like=group[0]).insert(FusedUpdateOp.of(group))
            results = iter(fused.results)
            for op in group:
                erase(op, [next(results) for _ in op.results])
        assert end.parent is not None
        for op in self.users:
            op.detach()
            end.parent.insert_op_before(op, end)


def _is_movable(op: Operation) -> bool:
    is_pure = isinstance(op, AtenOp) and not op.is_random and phase_of(op) == Phase.UPDATE
    return is_pure or isinstance(op, LoadOp | StoreOp)


def _kind(op: UpdateOp) -> tuple[object, ...]:
    """Returns a key that is equal for updates that differ only in their tensors."""
    shared = (*op.hyperparameters.values(), *op.guards.values())
    dtypes = tuple(tensor_of(value).dtype for value in op.results)
    return type(op), dtypes, shared, tuple(sorted(op.args.items()))
