"""Experts that pick each row's matrix with `weights[ids]` and call `bmm`, as expert ops."""

from xdsl.ir import Block, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.stacks import is_lookup, replace_lookup, untransposed
from shardir.passes.fusion.matchers import made_by

Routing = tuple[SSAValue, int]
"""The ids that the model indexes with, and the number of experts."""


def capture_batched(block: Block) -> bool:
    """Returns whether it found any."""
    checked: dict[Routing, SSAValue] = {}
    for op in list(block.ops):
        if isinstance(op, AtenOp) and op.name == "aten.bmm" and not tensor_of(op.results[0]).layout:
            _replace_product(op, checked)
    for (ids, experts), own_ids in checked.items():
        for op in dict.fromkeys(use.operation for use in ids.uses):
            if isinstance(op, AtenOp) and op is not own_ids.owner and is_lookup(op, ids, experts):
                (_replace_gradient if _is_outer_product(op.operands[-1]) else replace_lookup)(op, own_ids)
    return bool(checked)


def _replace_product(op: AtenOp, checked: dict[Routing, SSAValue]) -> None:
    """The matrices are on either side, and the rows are vectors on the other."""
    for side in (0, 1):
        (picked, transposed), vectors = untransposed(op.operands[side]), op.operands[1 - side]
        index = made_by(picked, "index", indices=(True,))
        if index is None or tensor_of(vectors).shape[2 - side] != 1 or not _picks_matrices(index):
            continue
        b, (weights, ids) = Builder(op), index.operands
        routing, shape = (ids, tensor_of(weights).shape[0]), tensor_of(op.results[0]).shape
        if routing not in checked:
            checked[routing] = _checked_ids(*routing)
        args = {"transposed": True} if transposed == (side == 1) else {}
        operands = _as_rows(vectors), weights, checked[routing]
        rows = b.aten("expert_mm", *operands, shape=(shape[0], shape[1 + side]), dtype=tensor_of(weights).dtype, **args)
        sources = [operand.owner for operand in op.operands]
        erase(op, [b.aten("view", rows, shape=shape)])
        erase_dead_producers(sources)
        return


def _picks_matrices(index: AtenOp) -> bool:
    weights, ids = map(tensor_of, index.operands)
    return len(weights.shape) == 3 and len(ids.shape) == 1 and ids.dtype in ("i32", "i64")


def _checked_ids(ids: SSAValue, experts: int) -> SSAValue:
    """As indices, negative ids count from the end and others out of range are errors. This keeps both."""
    b = Builder.after(ids)
    every = b.aten("arange", shape=(experts,), dtype="i64", start=0, end=experts, step=1)
    return b.aten("index", every, ids, shape=tensor_of(ids).shape, dtype="i64", indices=[True])


def _is_outer_product(matrices: SSAValue) -> bool:
    product = made_by(untransposed(matrices)[0], "bmm")
    return product is not None and tensor_of(product.operands[0]).shape[2] == 1


def _replace_gradient(op: AtenOp, ids: SSAValue) -> None:
    b, (matrices, transposed) = Builder(op), untransposed(op.operands[-1])
    product = made_by(matrices, "bmm")
    assert product is not None
    factors = [_as_rows(vectors) for vectors in product.operands][:: -1 if transposed else 1]
    sources = [operand.owner for operand in op.operands]
    erase(op, b.op("expert_outer", [*factors, ids], op.result_types))
    erase_dead_producers(sources)


def _as_rows(vectors: SSAValue) -> SSAValue:
    """A stack of matrices that have one row or one column, as one matrix.

    The view stands by its operand, so that both phases share it, and with it the dispatch of these rows.
    """
    vectors = untransposed(vectors)[0]
    count, rows, columns = tensor_of(vectors).shape
    return Builder.after(vectors).aten("view", vectors, shape=(count, rows * columns))
