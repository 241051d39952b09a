"""Matches the ways in which a trace reads a stack of experts' weights, beside their products.

It may transpose the stack, or look up each row's entry, as for a bias.
"""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from shardir.dialects.aten.experts import ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dataflow import producers
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.sorting import accumulates, is_zeros
from shardir.passes.fusion.matchers import both_orders, made_by, only_use_of


def replace_op(op: AtenOp, replacements: Sequence[SSAValue]) -> None:
    """Replaces an op's results, and erases it with what only it used."""
    sources = producers(op)
    erase(op, replacements)
    erase_dead_producers(sources)


def untransposed(matrices: SSAValue) -> tuple[SSAValue, bool]:
    """Returns a stack of matrices from before its transposes, and whether their number is odd."""
    transposed = False
    while permute := made_by(matrices, "permute", dims=(0, 2, 1)):
        matrices = permute.operands[0]
        transposed = not transposed
    return matrices, transposed


def is_lookup(op: AtenOp, ids: SSAValue, experts: int) -> bool:
    """Returns whether an op is `table[ids]` with an entry for each expert, or its gradient."""
    if op.arg("indices") != (True,) or op.operands[1] is not ids:
        return False
    table = tensor_of(op.operands[0])
    if table.shape[0] != experts:
        return False
    rows = tensor_of(op.operands[-1])
    adds_rows = accumulates(op) and is_zeros(op.operands[0]) and rows.shape[1:] == table.shape[1:]
    return op.name == "aten.index" or (adds_rows and rows.shape[:1] == tensor_of(ids).shape)


def replace_lookup(op: AtenOp, ids: SSAValue) -> None:
    """Replaces a lookup by `expert_select`, or its gradient by `expert_sum`."""
    table, _, *rows = op.operands
    if rows:
        erase(op, Builder(op).op("expert_sum", [*rows, ids], op.result_types))
        erase_dead_producers([table.owner])
    else:
        erase(op, Builder(op).op("expert_select", [table, ids], op.result_types))


def fold_bias(product: AtenOp) -> None:
    """Makes a bias that is added to an `expert_mm` one more operand of it.

    If it stayed apart, a product that is split inside its experts would have to be reduced while
    its rows are sorted.
    """
    (result,) = product.results
    total = result.get_user_of_unique_use()
    has_bias = len(product.operands) > 3
    if has_bias or not isinstance(total, AtenOp) or total.name != "aten.add":
        return
    for _, other in both_orders(total):
        select = only_use_of(other, "expert_select")
        types_agree = other.type == result.type == total.results[0].type
        if select and ids_of(select) is ids_of(product) and types_agree:
            operands = [*product.operands, select.operands[0]]
            b = Builder(total, like=product)
            erase(total, b.op("expert_mm", operands, [result.type], **product.args))
            erase_dead_producers([product, select])
            return
