"""How a trace reads stacked weights: transposed, or each row's entry, as it does a bias."""

from xdsl.ir import SSAValue

from shardir.dialects.aten.experts import ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.sorting import accumulates, is_zeros
from shardir.passes.fusion.matchers import both_orders, made_by, only_use_of


def untransposed(matrices: SSAValue) -> tuple[SSAValue, bool]:
    """A stack of matrices from before its transposes, and whether their number is odd."""
    transposed = False
    while permute := made_by(matrices, "permute", dims=(0, 2, 1)):
        matrices, transposed = permute.operands[0], not transposed
    return matrices, transposed


def is_lookup(op: AtenOp, ids: SSAValue, experts: int) -> bool:
    """`table[ids]`, as for a bias, or its gradient."""
    if op.arg("indices") != (True,) or op.operands[1] is not ids or tensor_of(op.operands[0]).shape[0] != experts:
        return False
    table, rows = tensor_of(op.operands[0]), tensor_of(op.operands[-1])
    adds_rows = accumulates(op) and is_zeros(op.operands[0]) and rows.shape[1:] == table.shape[1:]
    return op.name == "aten.index" or (adds_rows and rows.shape[:1] == tensor_of(ids).shape)


def replace_lookup(op: AtenOp, ids: SSAValue) -> None:
    table, _, *rows = op.operands
    erase(op, Builder(op).op("expert_sum" if rows else "expert_select", [*(rows or [table]), ids], op.result_types))
    erase_dead_producers([table.owner] if rows else [])


def fold_bias(product: AtenOp) -> None:
    """Apart, the bias would need a product that is split inside its experts to be reduced while its rows are sorted."""
    (result,), total = product.results, product.results[0].get_user_of_unique_use()
    if len(product.operands) > 3 or not isinstance(total, AtenOp) or total.name != "aten.add":
        return
    for _, other in both_orders(total):
        select = only_use_of(other, "expert_select")
        if select and ids_of(select) is ids_of(product) and other.type == result.type == total.results[0].type:
            operands = [*product.operands, select.operands[0]]
            erase(total, Builder(total, like=product).op("expert_mm", operands, [result.type], **product.args))
            erase_dead_producers([product, select])
            return
