"""The optimizer: neighbouring updates become one call of torch's fused kernel."""

from __future__ import annotations

from functools import partial

from xdsl.ir import Block, Operation, SSAValue

from shardir.backend.kernels import optimizers
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.base import Op
from shardir.dialects.builder import erase
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.optim import AdamOp, SgdOp, UpdateOp

MAX_CAST_BYTES = 1 << 28
"""Narrow gradients are widened for the kernel, at most this much at a time."""


class FusedUpdateOp(Op):
    """Updates that differ only in their tensors.

    The operands are the parameter, the gradient and the slots of each, then the `shared` ones, by name.
    Each has `width` results.
    """

    name = "backend.fused_update"


def fuse_updates(block: Block) -> None:
    """Never moves an op past a collective or into another phase: that order was chosen for all ranks together."""
    run: list[Operation] = []
    for op in list(block.ops):
        if isinstance(op, UpdateOp) or (run and _is_movable(op)):
            run.append(op)
        elif run:
            _fuse_run(run, op)
            run = []


def _is_movable(op: Operation) -> bool:
    is_pure = isinstance(op, AtenOp) and not op.is_random and phase_of(op) == Phase.UPDATE
    return is_pure or isinstance(op, LoadOp | StoreOp)


def _fuse_run(run: list[Operation], end: Operation) -> None:
    groups: dict[object, list[UpdateOp]] = {}
    later: list[Operation] = []
    waiting: set[Operation | Block] = set()
    cast = 0
    for op in run:
        depends = any(operand.owner in waiting for operand in op.operands)
        if isinstance(op, UpdateOp):
            if depends or cast > MAX_CAST_BYTES:
                _place(groups, later, op)
                groups, later, waiting, cast = {}, [], set(), 0
            groups.setdefault(_kind(op), []).append(op)
            cast += tensor_of(op.parameter).bytes * (tensor_of(op.parameter).dtype != tensor_of(op.gradient).dtype)
        elif depends:
            later.append(op)
        else:
            continue
        waiting.add(op)
    _place(groups, later, end)


def _kind(op: UpdateOp) -> tuple[object, ...]:
    shared = op.operands[len(op.results) + 1 :]
    dtypes = tuple(tensor_of(value).dtype for value in op.results)
    return type(op), dtypes, tuple(shared), tuple(sorted(op.args.items()))


def _place(groups: dict[object, list[UpdateOp]], later: list[Operation], before: Operation) -> None:
    assert before.parent is not None
    for group in groups.values():
        first, width = group[0], len(group[0].results)
        operands = [*(value for op in group for value in op.operands[: width + 1]), *first.operands[width + 1 :]]
        types = [type_ for op in group for type_ in op.result_types]
        shared = [*first.hyperparameters, *first.guards]
        fused = FusedUpdateOp.build(operands, types, adam=isinstance(first, AdamOp), width=width, shared=shared)
        fused.attributes = first.attributes | fused.attributes
        before.parent.insert_op_before(fused, before)
        for index, op in enumerate(group):
            erase(op, fused.results[index * width : (index + 1) * width])
    for op in later:
        op.detach()
        before.parent.insert_op_before(op, before)


def is_learning_rate(value: SSAValue) -> bool:
    """Whether only the kernels' `lr` takes a value, so that a tensor may stand for it."""
    return value.first_use is not None and all(
        isinstance(op := use.operation, FusedUpdateOp) and use.index == len(op.operands) - len(op.arg("shared"))
        for use in value.uses
    )


@lowering(FusedUpdateOp)
def _update(e: Emitter, op: FusedUpdateOp) -> Lowered:
    width, names, operands = op.arg("width"), op.arg("shared"), list(op.operands)
    shared = (AdamOp if op.arg("adam") else SgdOp).DEFAULTS | dict(zip(names, operands[-len(names) :], strict=True))
    rows = [operands[start : start + width + 1] for start in range(0, len(operands) - len(names), width + 1)]
    olds = [value for parameter, _, *slots in rows for value in (parameter, *slots)]
    news = [e.destination(new, over=old) or e.take(old) for old, new in zip(olds, op.results, strict=True)]
    # The kernel writes the unscaled gradients back.
    grads = [e.take(row[1]) if "grad_scale" in shared else e[row[1]] for row in rows]
    flags = ("maximize", "decoupled" if op.arg("adam") else "nesterov")
    kernel = partial(optimizers.adam if op.arg("adam") else optimizers.sgd, **{f: bool(op.arg(f)) for f in flags})
    e.call(kernel, grads, *(news[column::width] for column in range(width)), **shared)
    return news
