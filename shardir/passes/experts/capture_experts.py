"""From a model's way to run its experts to ops that say what it computes."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.experts import ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import steps_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.sorting import Permutation, Sorting, accumulates, is_ascending_sort, is_zeros
from shardir.passes.fusion.matchers import both_orders, made_by, only_use_of


@dataclass(frozen=True)
class CaptureExperts(ModulePass):
    """Replaces a sort of the batch's tokens by expert, and the `_grouped_mm` calls on them, by `aten.expert_*` ops.

    Runs after `canonicalize`, on ops without layouts. A sort needs the whole batch, but the new ops treat each token
    on its own, so they split like any other layer. Nothing depends on names: the sort goes only where the rules prove
    that its order is immaterial, whatever the router and the activation are, and anything else stays as it is.
    """

    name = "capture-experts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in steps_of(op):
            for sort in [inner for inner in function.body.block.ops if is_ascending_sort(inner)]:
                if isinstance(sort, AtenOp) and sort.parent and tensor_of(sort.operands[0]).dtype in ("i32", "i64"):
                    _capture(sort)


def _capture(sort: AtenOp) -> None:
    found = Sorting(sort)
    ops = [*found.moves, *found.products, *found.by_rows]
    if not found.holds or not found.products or any(tensor_of(v).layout for op in ops for v in op.results):
        return
    counters = {_counter(product.operands[2], found) for product in found.products}
    if len(counters) > 1 or (counter := counters.pop()) is None:
        return
    (experts,), ids = tensor_of(counter.results[0]).shape, found.ids
    if counter.arg("max") == experts:  # the last bin of such a histogram includes its upper edge
        ids = Builder(sort).aten("clamp", ids, max=experts - 1)
    lookups = [op for op in found.by_rows if _looks_up_by_expert(op, found.sorted_ids, experts)]
    found.sorted_ids.replace_all_uses_with(found.ids)
    sources = [operand.owner for op in ops for operand in op.operands]
    for op, by in found.moves.items():
        erase(op, [_moved(op, by)])
    for op in lookups:
        erase(op, [_lookup(op, ids)])
    for op in found.products:
        (_replace_product if len(tensor_of(op.operands[1]).shape) == 3 else _replace_gradient)(op, ids)
    erase_dead_producers([*sources, sort])


def _counter(offsets: SSAValue, found: Sorting) -> AtenOp | None:
    """If `offsets` is where each expert's rows end: the op that counts them."""
    running = made_by(_uncast(offsets), "cumsum")
    counter = _uncast(running.operands[0]).owner if running else None
    if not isinstance(counter, AtenOp) or len(counter.results) != 1 or len(tensor_of(counter.results[0]).shape) != 1:
        return None
    (experts,) = tensor_of(counter.results[0]).shape
    if counter.name == "aten.histc" and counter.arg("min") == 0 and counter.arg("max") in (experts - 1, experts):
        counted = counter.operands[0]
    elif accumulates(counter) and is_zeros(counter.operands[0]) and made_by(counter.operands[2], "full", fill_value=1):
        counted = counter.operands[1]
    else:
        return None
    return counter if _uncast(counted) in (found.sorted_ids, _uncast(found.ids)) else None


def _uncast(value: SSAValue) -> SSAValue:
    """Without the views, and the casts that keep a count or an id as it is."""
    op = made_by(value, "view") or made_by(value, "to")
    return _uncast(op.operands[0]) if op and tensor_of(value).dtype in ("i32", "i64", "f32", "f64") else value


def _looks_up_by_expert(op: AtenOp, ids: SSAValue, experts: int) -> bool:
    """`table[ids]`, as for a bias, or its gradient."""
    if op.arg("indices") != (True,) or op.operands[1] is not ids or tensor_of(op.operands[0]).shape[0] != experts:
        return False
    table, rows = tensor_of(op.operands[0]), tensor_of(op.operands[-1])
    adds_rows = accumulates(op) and is_zeros(op.operands[0]) and rows.shape[1:] == table.shape[1:]
    return op.name == "aten.index" or (adds_rows and rows.shape[:1] == tensor_of(ids).shape)


def _lookup(op: AtenOp, ids: SSAValue) -> SSAValue:
    table, _, *rows = op.operands
    return Builder(op).op("expert_sum" if rows else "expert_select", [*(rows or [table]), ids], op.result_types)[0]


def _moved(op: AtenOp, by: Permutation) -> SSAValue:
    """What an op gives when the order is 0, 1, 2, ...: each token's row repeated, or the sum of its rows."""
    b, (base, _, *updates) = Builder(op), op.operands
    tokens, *features = tensor_of(base).shape
    spread = (tokens, by.repeats, *features)
    if not updates:
        if by.repeats == 1:
            return base
        repeated = b.aten("expand", b.aten("view", base, shape=(tokens, 1, *features)), shape=spread)
        return b.aten("view", repeated, shape=tensor_of(op.results[0]).shape)
    rows = updates[0]
    if by.repeats > 1:
        rows = b.aten("sum", b.aten("view", rows, shape=spread), shape=(tokens, *features), dim=[1], keepdim=False)
    return b.aten("add", base, rows) if accumulates(op) and not is_zeros(base) else rows


def _replace_product(op: AtenOp, ids: SSAValue) -> None:
    """The weight's transpose and the bias become part of the op, so that it reads the parameters themselves."""
    rows, weight, _ = op.operands
    weight, transposed = _untransposed(weight)
    last, bias = op, list[SSAValue]()
    total = op.results[0].get_user_of_unique_use()
    for _, other in both_orders(total) if isinstance(total, AtenOp) and total.name == "aten.add" else ():
        select = only_use_of(other, "expert_select")
        if select and isinstance(total, AtenOp) and ids_of(select) is ids and other.type == op.results[0].type:
            last, bias = total, [select.operands[0]]
    args = {"transposed": True} if transposed else {}
    product = Builder(last, like=op).op("expert_mm", [rows, weight, ids, *bias], op.result_types, **args)
    sources = [operand.owner for operand in last.operands]
    erase(last, product)
    erase_dead_producers(sources)


def _replace_gradient(op: AtenOp, ids: SSAValue) -> None:
    """The gradient comes out as its parameter lies, since swapping the operands transposes it."""
    b, (columns, right, _) = Builder(op), op.operands
    transpose = made_by(columns, "permute", dims=(1, 0))
    shape = tensor_of(columns).shape[::-1]
    left = transpose.operands[0] if transpose else b.aten("permute", columns, shape=shape, dims=[1, 0])
    last = op
    while (user := last.results[0].get_user_of_unique_use()) and (
        permute := user.results and made_by(user.results[0], "permute", dims=(0, 2, 1))
    ):
        last, left, right = permute, right, left
    sources = [operand.owner for operand in last.operands]
    erase(last, b.op("expert_outer", [left, right, ids], last.result_types))
    erase_dead_producers(sources)


def _untransposed(weight: SSAValue) -> tuple[SSAValue, bool]:
    transposed = False
    while permute := made_by(weight, "permute", dims=(0, 2, 1)):
        weight, transposed = permute.operands[0], not transposed
    return weight, transposed
