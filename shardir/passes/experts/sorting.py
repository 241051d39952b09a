"""The proof that a program gives the same results without one of its sorts.

A model sorts its rows by expert only so that one kernel can multiply them. If every op on the sorted rows treats them
one by one, as its rule says, then the order is immaterial, and the rows may stay where they are.
"""

from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import factors_in

GROUPED_MM = "aten._grouped_mm.default"

_READS = frozenset({"aten.index", "aten.index_select", "aten.gather"})
_ADDS = frozenset({"aten.index_add", "aten.scatter_add"})
_WRITES = frozenset({"aten.index_put", "aten.index_copy", "aten.scatter"})


class Permutation(NamedTuple):
    """What a tensor of indices holds: the sort's order divided by `repeats`, or the inverse of that order."""

    repeats: int = 1
    """Each token fills this many rows, one for each of its experts."""
    is_inverse: bool = False


class Sorting:
    """Follows the results of an `aten.sort` through the ops after it. `holds` says whether the order is immaterial."""

    def __init__(self, sort: AtenOp) -> None:
        self.ids, (self.sorted_ids, order) = sort.operands[0], sort.results
        self.count = tensor_of(self.ids).shape[0]
        self.rows: dict[SSAValue, int] = {self.sorted_ids: 0}
        """The values that are in sorted order, each with the dim."""
        self.permutations: dict[SSAValue, Permutation] = {order: Permutation()}
        self.moves: dict[AtenOp, Permutation] = {}
        """The ops that read or write rows through a permutation."""
        self.products: list[AtenOp] = []
        self.by_rows: list[AtenOp] = []
        """All other ops on sorted rows."""
        self.holds = self._follow(sort)

    def _follow(self, sort: Operation) -> bool:
        pending, op = {use.operation for result in sort.results for use in result.uses}, sort.next_op
        while pending and op is not None:
            if op in pending:
                pending.remove(op)
                if not isinstance(op, AtenOp) or not self._admits(op):
                    return False
                followed = (value for value in op.results if value in self.rows or value in self.permutations)
                pending.update(use.operation for value in followed for use in value.uses)
            op = op.next_op
        return True

    def _admits(self, op: AtenOp) -> bool:
        if op.operands[0] in self.permutations:
            return self._derives_permutation(op, self.permutations[op.operands[0]])
        if len(op.operands) > 1 and op.operands[1] in self.permutations:
            return self._moves_rows(op, self.permutations[op.operands[1]])
        if op.arg("target") == GROUPED_MM:
            return self._multiplies(op)
        return self.permutations.keys().isdisjoint(op.operands) and self._treats_rows_alike(op)

    def _derives_permutation(self, op: AtenOp, source: Permutation) -> bool:
        result, divisor = op.results[-1], op.arg("other")
        divides = op.name == "aten.floor_divide" or (op.name == "aten.div" and op.arg("rounding_mode"))
        if divides and source == Permutation() and type(divisor) is int and divisor > 0:
            self.permutations[result] = Permutation(divisor)
        elif op.name in ("aten.view", "aten.expand") and tensor_of(result).shape[0] == self.count:
            self.permutations[result] = source
        elif is_ascending_sort(op) and source == Permutation() and not op.results[0].uses:
            self.permutations[result] = Permutation(is_inverse=True)
        return result in self.permutations and len(op.operands) == 1

    def _moves_rows(self, op: AtenOp, by: Permutation) -> bool:
        base, _, *updates = op.operands
        if not _indexes_rows(op) or tensor_of(base).shape[0] * by.repeats != self.count:
            return False
        if op.name in _READS:
            is_known, sorts = self.rows.get(base) == (0 if by.is_inverse else None), not by.is_inverse
        elif by == Permutation() and not accumulates(op) and _counts_up(updates[0]):
            self.permutations[op.results[0]] = Permutation(is_inverse=True)
            return True
        else:
            is_known, sorts = self.rows.get(updates[0]) == (None if by.is_inverse else 0), by.is_inverse
            # What is added to must be in the order of the result, and what is overwritten must be so completely.
            is_known &= (is_zeros(base) or not sorts) and base not in self.rows if accumulates(op) else by.repeats == 1
        if is_known and sorts:
            self.rows[op.results[0]] = 0
        self.moves[op] = by
        return is_known and self.permutations.keys().isdisjoint(updates)

    def _multiplies(self, op: AtenOp) -> bool:
        """Sorted rows by stacked weights, or by other sorted rows, which gives the weights' gradient."""
        if len(op.operands) != 3 or not self.permutations.keys().isdisjoint(op.operands):
            return False
        ranks = [len(tensor_of(value).shape) for value in op.operands]
        dims = [self.rows.get(value) for value in op.operands]
        self.products.append(op)
        if (ranks, dims) == ([2, 3, 1], [0, None, None]):
            self.rows[op.results[0]] = 0
            return True
        return (ranks, dims) == ([2, 2, 1], [1, 0, None])

    def _treats_rows_alike(self, op: AtenOp) -> bool:
        """A factor that can be split anywhere, with no regard to which rank gets which part, can also be permuted."""
        rule = op.rule
        tensors = list(zip(op.operands, rule.operands, strict=True))
        row, *others = {dims[self.rows[value]] for value, dims in tensors if value in self.rows}
        if others or len(row) != 1 or row[0] in rule.whole | rule.located or op.is_random:
            return False
        if any(
            row[0] in factors_in(dims) and value not in self.rows and not _is_fill(value) for value, dims in tensors
        ):
            return False
        for result, dims in zip(op.results, rule.results, strict=True):
            if row in dims:
                self.rows[result] = dims.index(row)
            elif row[0] in factors_in(dims):
                return False
        self.by_rows.append(op)
        return True


def is_ascending_sort(op: Operation) -> bool:
    is_sort = isinstance(op, AtenOp) and op.name == "aten.sort" and not op.arg("descending")
    return is_sort and len(tensor_of(op.operands[0]).shape) == 1


def accumulates(op: AtenOp) -> bool:
    return op.name in _ADDS or bool(op.arg("accumulate"))


def is_zeros(value: SSAValue) -> bool:
    return isinstance(value.owner, AtenOp) and _is_fill(value) and value.owner.arg("fill_value") == 0


def _is_fill(value: SSAValue) -> bool:
    return isinstance(value.owner, AtenOp) and value.owner.name == "aten.full"


def _counts_up(value: SSAValue) -> bool:
    op = value.owner
    return isinstance(op, AtenOp) and op.name == "aten.arange" and (op.arg("start", 0), op.arg("step", 1)) == (0, 1)


def _indexes_rows(op: AtenOp) -> bool:
    """Whether an op reads or writes whole rows of its first operand, one for each row of its second."""
    reads = op.name in _READS
    if not (reads or op.name in _ADDS | _WRITES) or len(op.operands) != (2 if reads else 3):
        return False
    if op.arg("dim", 0) != 0 or op.arg("indices", (True,)) != (True,) or "reduce" in op.args or "alpha" in op.args:
        return False
    base, index = (tensor_of(value) for value in op.operands[:2])
    rows = tensor_of(op.results[0] if reads else op.operands[2])
    return rows.shape == (*index.shape[:1], *base.shape[1:]) and rows.dtype == base.dtype
