"""Proves that a program gives the same results without one of its sorts.

A model sorts its rows by expert only so that one kernel can multiply them. If every op on the
sorted rows treats them one by one, as its rule says, then the order is immaterial, and the rows may
stay where they are.
"""

from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import factors_in
from shardir.passes.fusion.matchers import made_by

GROUPED_MM = "aten._grouped_mm.default"

_READS = frozenset({"aten.index", "aten.index_select", "aten.gather"})
_ADDS = frozenset({"aten.index_add", "aten.scatter_add"})
_WRITES = frozenset({"aten.index_put", "aten.index_copy", "aten.scatter"})


class Permutation(NamedTuple):
    """What a tensor of indices holds: the sort's order divided by `repeats`, or its inverse."""

    repeats: int = 1
    """Each token fills this many rows, one for each of its experts."""
    is_inverse: bool = False


class SortAnalysis:
    """Follows the results of an `aten.sort` through the ops after it, and classifies those.

    `is_removable` says whether all of them are of a kind to which the order is immaterial.
    """

    def __init__(self, sort: AtenOp) -> None:
        self.ids = sort.operands[0]
        (self.sorted_ids, order) = sort.results
        self.count = tensor_of(self.ids).shape[0]
        self.rows: dict[SSAValue, int] = {self.sorted_ids: 0}
        """The values that are in sorted order, each with the dim."""
        self.permutations: dict[SSAValue, Permutation] = {order: Permutation()}
        self.moves: dict[AtenOp, Permutation] = {}
        """The ops that read or write rows through a permutation."""
        self.products: list[AtenOp] = []
        """The calls of `_grouped_mm`."""
        self.by_rows: list[AtenOp] = []
        """All other ops on sorted rows."""
        self.is_removable = self._follow(sort)

    def _follow(self, sort: Operation) -> bool:
        """Visits the ops that depend on the order, and returns whether all are admitted."""
        pending = {use.operation for result in sort.results for use in result.uses}
        op = sort.next_op
        while pending and op is not None:
            if op in pending:
                pending.remove(op)
                if not isinstance(op, AtenOp) or not self._admits(op):
                    return False
                followed = filter(self._depends_on_order, op.results)
                pending.update(use.operation for value in followed for use in value.uses)
            op = op.next_op
        return True

    def _depends_on_order(self, value: SSAValue) -> bool:
        return value in self.rows or value in self.permutations

    def _admits(self, op: AtenOp) -> bool:
        """Records what an op does with sorted rows or indices. Returns False if unknown."""
        if op.operands[0] in self.permutations:
            return self._derives_permutation(op, self.permutations[op.operands[0]])
        if len(op.operands) > 1 and op.operands[1] in self.permutations:
            return self._moves_rows(op, self.permutations[op.operands[1]])
        if op.arg("target") == GROUPED_MM:
            return self._multiplies(op)
        return self.permutations.keys().isdisjoint(op.operands) and self._treats_rows_alike(op)

    def _derives_permutation(self, op: AtenOp, source: Permutation) -> bool:
        """Admits an op that makes indices from indices: `order // k`, a view, or an `argsort`."""
        result = op.results[-1]
        divisor = op.arg("other")
        rounds = op.name == "aten.div" and op.arg("rounding_mode")
        divides = op.name == "aten.floor_divide" or rounds
        if divides and source == Permutation() and type(divisor) is int and divisor > 0:
            self.permutations[result] = Permutation(divisor)
        elif op.name in ("aten.view", "aten.expand") and tensor_of(result).shape[0] == self.count:
            self.permutations[result] = source
        elif is_ascending_sort(op) and source == Permutation() and not op.results[0].uses:
            self.permutations[result] = Permutation(is_inverse=True)
        return result in self.permutations and len(op.operands) == 1

    def _moves_rows(self, op: AtenOp, by: Permutation) -> bool:
        """Admits an op that indexes with a permutation, to sort rows or to put them back."""
        base, _, *updates = op.operands
        if not _indexes_rows(op) or tensor_of(base).shape[0] * by.repeats != self.count:
            return False
        reads = op.name in _READS
        if not reads and by == Permutation() and not accumulates(op) and _counts_up(updates[0]):
            # This is `inverse[order] = arange(n)`.
            self.permutations[op.results[0]] = Permutation(is_inverse=True)
            return True
        # Reading through the order sorts, and so does writing through its inverse.
        sorts = reads != by.is_inverse
        source = base if reads else updates[0]
        is_known = self.rows.get(source) == (None if sorts else 0)
        if not reads:
            is_known &= self._may_write_into(base, op, by, sorts)
        if is_known and sorts:
            self.rows[op.results[0]] = 0
        self.moves[op] = by
        return is_known and self.permutations.keys().isdisjoint(updates)

    def _may_write_into(self, base: SSAValue, op: AtenOp, by: Permutation, sorts: bool) -> bool:
        """Returns whether what `base` held before cannot bring another order into the result."""
        if not accumulates(op):
            return by.repeats == 1  # every row is overwritten
        return (is_zeros(base) or not sorts) and base not in self.rows

    def _multiplies(self, op: AtenOp) -> bool:
        """Admits sorted rows times stacked weights, or times other sorted rows for a gradient."""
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
        """Admits an op whose rule treats the sorted rows one by one.

        A factor that can be split anywhere, with no regard to which rank gets which part, can also
        be permuted.
        """
        rule = op.rule
        tensors = list(zip(op.operands, rule.operands, strict=True))
        row, *others = {dims[self.rows[value]] for value, dims in tensors if value in self.rows}
        if others or len(row) != 1 or row[0] in rule.whole | rule.located or op.is_random:
            return False
        with_rows = (value for value, dims in tensors if row[0] in factors_in(dims))
        if not all(value in self.rows or _is_fill(value) for value in with_rows):
            return False
        for result, dims in zip(op.results, rule.results, strict=True):
            if row in dims:
                self.rows[result] = dims.index(row)
            elif row[0] in factors_in(dims):
                return False
        self.by_rows.append(op)
        return True


def is_ascending_sort(op: Operation) -> bool:
    """Returns whether an op sorts a vector, the smallest element first."""
    is_sort = isinstance(op, AtenOp) and op.name == "aten.sort" and not op.arg("descending")
    return is_sort and len(tensor_of(op.operands[0]).shape) == 1


def accumulates(op: AtenOp) -> bool:
    """Returns whether an op adds into its first operand at some indices."""
    return op.name in _ADDS or bool(op.arg("accumulate"))


def is_zeros(value: SSAValue) -> bool:
    return made_by(value, "full", fill_value=0) is not None


def _is_fill(value: SSAValue) -> bool:
    return made_by(value, "full") is not None


def _counts_up(value: SSAValue) -> bool:
    op = made_by(value, "arange")
    return op is not None and op.arg("start", 0) == 0 and op.arg("step", 1) == 1


def _indexes_rows(op: AtenOp) -> bool:
    """Returns whether an op reads or writes whole rows of its first operand, one for each index."""
    reads = op.name in _READS
    if not (reads or op.name in _ADDS | _WRITES) or len(op.operands) != (2 if reads else 3):
        return False
    is_along_rows = op.arg("dim", 0) == 0 and op.arg("indices", (True,)) == (True,)
    if not is_along_rows or "reduce" in op.args or "alpha" in op.args:
        return False
    base, index = (tensor_of(value) for value in op.operands[:2])
    rows = tensor_of(op.results[0] if reads else op.operands[2])
    return rows.shape == (*index.shape[:1], *base.shape[1:]) and rows.dtype == base.dtype
