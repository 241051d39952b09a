"""Captures experts that pick each row's matrix with `weights[ids]` and call `bmm`."""

from xdsl.ir import Block, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import tensor_of
from shardir.passes.experts.stacks import is_lookup, replace_lookup, replace_op, untransposed
from shardir.passes.fusion.matchers import made_by

_Routing = tuple[SSAValue, int]
"""The ids that the model indexes with, and the number of experts."""


def capture_batched(block: Block) -> bool:
    """Replaces such products, their gradients and their biases. Returns whether it found any."""
    checked: dict[_Routing, SSAValue] = {}  # the ids that the new ops read
    for op in list(block.ops):
        if isinstance(op, AtenOp) and op.name == "aten.bmm" and not tensor_of(op.results[0]).layout:
            _replace_product(op, checked)
    for (ids, experts), own_ids in checked.items():
        for op in dict.fromkeys(use.operation for use in ids.uses):
            if isinstance(op, AtenOp) and op is not own_ids.owner and is_lookup(op, ids, experts):
                if _is_outer_product(op.operands[-1]):
                    _replace_gradient(op, own_ids)
                else:
                    replace_lookup(op, own_ids)
    return bool(checked)


def _replace_product(op: AtenOp, checked: dict[_Routing, SSAValue]) -> None:
    """Replaces a `bmm` by `expert_mm`, if one side is picked matrices and the other is vectors."""
    for side in (0, 1):
        picked, transposed = untransposed(op.operands[side])
        vectors = op.operands[1 - side]
        are_vectors = tensor_of(vectors).shape[2 - side] == 1
        index = made_by(picked, "index", indices=(True,))
        if index is None or not are_vectors or not _picks_matrices(index):
            continue
        weights, ids = index.operands
        routing = (ids, tensor_of(weights).shape[0])
        if routing not in checked:
            checked[routing] = _checked_ids(*routing)
        # `expert_mm` has the matrix on the right, and moving it there transposes it.
        args = {"transposed": True} if transposed == (side == 1) else {}
        operands = _as_rows(vectors), weights, checked[routing]
        shape = tensor_of(op.results[0]).shape
        flat = (shape[0], shape[1 + side])
        b = Builder(op)
        rows = b.aten("expert_mm", *operands, shape=flat, dtype=tensor_of(weights).dtype, **args)
        replace_op(op, [b.aten("view", rows, shape=shape)])
        return


def _picks_matrices(index: AtenOp) -> bool:
    weights, ids = map(tensor_of, index.operands)
    return len(weights.shape) == 3 and len(ids.shape) == 1 and ids.dtype in ("i32", "i64")


def _checked_ids(ids: SSAValue, experts: int) -> SSAValue:
    """Emits `arange(experts)[ids]`, so that the ids keep their meaning as indices.

    Negative ids then still count from the end, and others out of range are still errors.
    """
    b = Builder.after(ids)
    every = b.aten("arange", shape=(experts,), dtype="i64", start=0, end=experts, step=1)
    return b.aten("index", every, ids, shape=tensor_of(ids).shape, dtype="i64", indices=[True])


def _is_outer_product(matrices: SSAValue) -> bool:
    product = made_by(untransposed(matrices)[0], "bmm")
    return product is not None and tensor_of(product.operands[0]).shape[2] == 1


def _replace_gradient(op: AtenOp, ids: SSAValue) -> None:
    """Replaces the weights' gradient, a sum of outer products by expert, by `expert_outer`."""
    matrices, transposed = untransposed(op.operands[-1])
    product = made_by(matrices, "bmm")
    assert product is not None
    factors = [_as_rows(vectors) for vectors in product.operands]
    if transposed:
        factors.reverse()
    replace_op(op, Builder(op).op("expert_outer", [*factors, ids], op.result_types))


def _as_rows(vectors: SSAValue) -> SSAValue:
    """Returns a stack of matrices that have one row or one column as one matrix.

    The view stands by its operand, so that both phases share it, and with it the dispatch of these
    rows.
    """
    vectors = untransposed(vectors)[0]
    count, rows, columns = tensor_of(vectors).shape
    return Builder.after(vectors).aten("view", vectors, shape=(count, rows * columns))
