"""Experts that sort their tokens and call `_grouped_mm`, as expert ops."""

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.sorting import Permutation, Sorting, accumulates, is_zeros
from shardir.passes.experts.stacks import is_lookup, replace_lookup, untransposed
from shardir.passes.fusion.matchers import made_by


def capture_sorted(sort: AtenOp) -> None:
    """Removes the sort, if the program sorts only in order to multiply."""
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
    lookups = [op for op in found.by_rows if is_lookup(op, found.sorted_ids, experts)]
    found.sorted_ids.replace_all_uses_with(found.ids)
    sources = [operand.owner for op in ops for operand in op.operands]
    for op, by in found.moves.items():
        erase(op, [_moved(op, by)])
    for op in lookups:
        replace_lookup(op, ids)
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
    """The transpose becomes part of the op, so that it reads the parameter itself."""
    weight, transposed = untransposed(op.operands[1])
    args = {"transposed": True} if transposed else {}
    erase(op, Builder(op).op("expert_mm", [op.operands[0], weight, ids], op.result_types, **args))


def _replace_gradient(op: AtenOp, ids: SSAValue) -> None:
    """The gradient comes out as its parameter lies, since swapping the operands transposes it."""
    b, (columns, right, _) = Builder(op), op.operands
    transpose = made_by(columns, "permute", dims=(1, 0))
    shape = tensor_of(columns).shape[::-1]
    left = transpose.operands[0] if transpose else b.aten("permute", columns, shape=shape, dims=[1, 0])
    last = op
    while (user := last.results[0].get_user_of_unique_use()) and user.results:
        if not (permute := made_by(user.results[0], "permute", dims=(0, 2, 1))):
            break
        last, left, right = permute, right, left
    sources = [operand.owner for operand in last.operands]
    erase(last, b.op("expert_outer", [left, right, ids], last.result_types))
    erase_dead_producers(sources)
