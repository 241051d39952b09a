"""Captures experts that sort their tokens and call `_grouped_mm`."""

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.experts.sorting import Permutation, SortAnalysis, accumulates, is_zeros
from shardir.passes.experts.stacks import is_lookup, replace_lookup, replace_op, untransposed
from shardir.passes.fusion.matchers import input_of, made_by


def capture_sorted(sort: AtenOp) -> None:
    """Removes a sort, if the program sorts only in order to multiply each expert's rows.

    The products become expert ops on the rows in their own order.
    """
    found = SortAnalysis(sort)
    ops = [*found.moves, *found.products, *found.by_rows]
    has_layouts = any(tensor_of(result).layout for op in ops for result in op.results)
    if not found.is_removable or not found.products or has_layouts:
        return
    counters = {_counter(product.operands[2], found) for product in found.products}
    counter = counters.pop() if len(counters) == 1 else None
    if counter is None:
        return
    (experts,) = tensor_of(counter.results[0]).shape
    ids = found.ids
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
        reads_weights = len(tensor_of(op.operands[1]).shape) == 3
        if reads_weights:
            _replace_product(op, ids)
        else:
            _replace_gradient(op, ids)
    erase_dead_producers([*sources, sort])


def _counter(offsets: SSAValue, found: SortAnalysis) -> AtenOp | None:
    """Returns the op that counts each expert's rows, if `offsets` is the running sum of that."""
    running = made_by(_uncast(offsets), "cumsum")
    counter = _uncast(running.operands[0]).owner if running else None
    if not isinstance(counter, AtenOp) or (counted := _counted_by(counter)) is None:
        return None
    return counter if _uncast(counted) in (found.sorted_ids, _uncast(found.ids)) else None


def _counted_by(op: AtenOp) -> SSAValue | None:
    """Returns the ids that an op counts, with a histogram or by adding ones to zeros."""
    if len(op.results) != 1 or len(tensor_of(op.results[0]).shape) != 1:
        return None
    (experts,) = tensor_of(op.results[0]).shape
    if op.name == "aten.histc" and op.arg("min") == 0 and op.arg("max") in (experts - 1, experts):
        return op.operands[0]
    adds_to_zeros = accumulates(op) and is_zeros(op.operands[0])
    if adds_to_zeros and made_by(op.operands[2], "full", fill_value=1):
        return op.operands[1]
    return None


def _uncast(value: SSAValue) -> SSAValue:
    """Looks through views, and through the casts that keep a count or an id as it is."""
    op = made_by(value, "view") or made_by(value, "to")
    is_exact = tensor_of(value).dtype in ("i32", "i64", "f32", "f64")
    return _uncast(op.operands[0]) if op and is_exact else value


def _moved(op: AtenOp, by: Permutation) -> SSAValue:
    """Emits what a move of rows gives without the sort, when the order is 0, 1, 2, ...

    A read gives each token's row repeated, and a write the sum of each token's rows.
    """
    b = Builder(op)
    (base, _, *updates) = op.operands
    tokens, *features = tensor_of(base).shape
    spread = (tokens, by.repeats, *features)
    if not updates:
        if by.repeats == 1:
            return base
        repeated = b.aten(
            "expand", b.aten("view", base, shape=(tokens, 1, *features)), shape=spread
        )
        return b.aten("view", repeated, shape=tensor_of(op.results[0]).shape)
    rows = updates[0]
    if by.repeats > 1:
        by_token = b.aten("view", rows, shape=spread)
        rows = b.aten("sum", by_token, shape=(tokens, *features), dim=[1], keepdim=False)
    return b.aten("add", base, rows) if accumulates(op) and not is_zeros(base) else rows


def _replace_product(op: AtenOp, ids: SSAValue) -> None:
    """Replaces a product and its weight's transpose by `expert_mm` on the parameter itself."""
    weight, transposed = untransposed(op.operands[1])
    args = {"transposed": True} if transposed else {}
    erase(op, Builder(op).op("expert_mm", [op.operands[0], weight, ids], op.result_types, **args))


def _replace_gradient(op: AtenOp, ids: SSAValue) -> None:
    """Replaces the weights' gradient, and the transposes after it, by `expert_outer`.

    The gradient comes out as its parameter lies, since swapping the operands transposes it.
    """
    b = Builder(op)
    (columns, right, _) = op.operands
    transpose = made_by(columns, "permute", dims=(1, 0))
    shape = tensor_of(columns).shape[::-1]
    left = input_of(transpose) or b.aten("permute", columns, shape=shape, dims=[1, 0])
    last = op
    while permute := _transpose_after(last):
        last = permute
        left, right = right, left
    replace_op(last, b.op("expert_outer", [left, right, ids], last.result_types))


def _transpose_after(op: AtenOp) -> AtenOp | None:
    """Returns the only user of a stack of matrices, if it transposes them."""
    user = op.results[0].get_user_of_unique_use()
    return made_by(user.results[0], "permute", dims=(0, 2, 1)) if user and user.results else None
