"""The planning problem as an integer program, for HiGHS, which calls a variable a column.

Each node has a binary column for each strategy, and exactly one of them is 1. Each reader of a
tensor has a column for each pair of layouts (made in, read in), whose sums must equal the binaries
on both sides. That linearises the reshard's cost, and keeps the relaxation tight. A reshard is paid
for once, however many readers use it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardir.dialects.dist.layout import Layout
from shardir.passes.cost import Cluster, reshard_seconds
from shardir.passes.planning.problem import PlanEdge, PlanNode, Problem, Strategy

_MICROSECONDS = 1e6
"""In a second. Costs are in microseconds."""

_TIE_BREAKER = 1e-3
"""What a split costs in itself, so that of two equal plans the one that splits less wins."""

_LARGE = 10_000
"""A problem of more columns is solved nearly, and not exactly."""

_ColumnsByLayout = dict[Layout, list[int]]
"""For each layout, the binaries of the strategies that have it."""


class Solution(NamedTuple):
    """The strategy that the solver picked for each node, and whether it ran out of time."""

    picks: dict[PlanNode, Strategy]
    timed_out: bool

    @property
    def bytes(self) -> float:
        return sum(node.count * strategy.bytes for node, strategy in self.picks.items())


class _Constraint(NamedTuple):
    """`low <= sum(coefficient * column) <= high`."""

    coefficients: dict[int, float]
    low: float
    high: float


class Solver:
    """Sets a problem up once, and solves it for any number of memory budgets."""

    def __init__(self, problem: Problem, cluster: Cluster) -> None:
        self.cluster = cluster
        self.costs: list[float] = []
        """The objective's coefficient for each column. All columns lie between 0 and 1."""
        self.constraints: list[_Constraint] = []
        self.binaries = {node: self._add_node(node) for node in problem.nodes.values()}
        for edge, count in problem.edges.items():
            self._add_edge(edge, count)

    @property
    def least_bytes(self) -> float:
        """The bytes of the smallest plan."""
        return sum(node.count * _smallest(node).bytes for node in self.binaries)

    def solve(self, budget: float, seconds: float) -> Solution:
        """Returns the fastest picks within a budget of bytes, or else the smallest."""
        import highspy  # it takes longer to load than the rest of shardir-opt

        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.setOptionValue("threads", 1)
        highs.setOptionValue("mip_rel_gap", 1e-6)
        highs.setOptionValue("time_limit", seconds)
        count = len(self.costs)
        highs.addCols(count, self.costs, [0.0] * count, [1.0] * count, 0, [], [], [])
        _add_rows(highs, [*self.constraints, self._memory_constraint(budget)])
        binaries = [column for _, column, _ in self._strategies()]
        if count > _LARGE:
            self._narrow_by_relaxation(highs, binaries)
        kinds = np.full(len(binaries), highspy.HighsVarType.kInteger.value, np.uint8)
        highs.changeColsIntegrality(len(binaries), binaries, kinds)
        highs.run()

        solution = highs.getSolution()
        if not solution.value_valid:  # the time ran out before any solution
            return Solution({node: _smallest(node) for node in self.binaries}, timed_out=True)
        values = list(solution.col_value)
        picks = {
            node: strategy for node, column, strategy in self._strategies() if values[column] > 0.5
        }
        return Solution(picks, highs.getModelStatus() == highspy.HighsModelStatus.kTimeLimit)

    def _narrow_by_relaxation(self, highs: Any, binaries: Sequence[int]) -> None:
        """Rules out the strategies that have no share in the optimum of the relaxed problem.

        A budget that binds makes a knapsack, whose last percent is slow to prove. The relaxation
        leaves only a few nodes open, and their smallest strategies still meet the budget.
        """
        highs.setOptionValue("presolve", "off")  # it takes longer than the solve
        highs.run()
        highs.setOptionValue("presolve", "choose")
        if highs.getModelStatus().name == "kOptimal":
            values = list(highs.getSolution().col_value)
            unused = [column for column in binaries if values[column] < 1e-9]
            highs.changeColsBounds(len(unused), unused, [0.0] * len(unused), [0.0] * len(unused))

    def _memory_constraint(self, budget: float) -> _Constraint:
        budget = max(budget, self.least_bytes * (1 + 1e-6), 1.0)  # so that there is a solution
        # In shares of the budget, since counts of bytes are too large for the solver's tolerances.
        shares = {
            column: node.count * strategy.bytes / budget
            for node, column, strategy in self._strategies()
            if strategy.bytes
        }
        return _Constraint(shares, 0.0, 1.0)

    def _strategies(self) -> Iterator[tuple[PlanNode, int, Strategy]]:
        """Yields every strategy, after its node and its column."""
        for node, columns in self.binaries.items():
            for column, strategy in zip(columns, node.strategies, strict=True):
                yield node, column, strategy

    def _add_column(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def _add_node(self, node: PlanNode) -> list[int]:
        """Adds and returns a binary for each strategy. Exactly one of them is 1."""
        columns: list[int] = []
        for index, strategy in enumerate(node.strategies):
            penalty = _TIE_BREAKER if index > 0 else 0  # the first strategy adds no split
            cost = strategy.seconds * _MICROSECONDS + penalty
            columns.append(self._add_column(node.count * cost))
        self.constraints.append(_Constraint(dict.fromkeys(columns, 1.0), 1.0, 1.0))
        return columns

    def _add_edge(self, edge: PlanEdge, count: int) -> None:
        """Adds the cost of the reshards of a tensor, which stands for `count` alike."""
        node, result = edge.source
        made = self._by_layout(node, [strategy.results[result] for strategy in node.strategies])
        shared: dict[tuple[Layout, Layout], int] = {}  # 1 if any reader needs that reshard
        for reader, operand in dict.fromkeys(edge.readers):
            layouts = [strategy.operands[operand] for strategy in reader.strategies]
            for pair, column in self._add_pairs(made, self._by_layout(reader, layouts)).items():
                seconds = reshard_seconds(*pair, edge.dtype, self.cluster, edge.is_gradient)
                cost = count * _MICROSECONDS * seconds
                if len(edge.readers) == 1:
                    self.costs[column] = cost
                elif cost:
                    if pair not in shared:
                        shared[pair] = self._add_column(cost)
                    at_least_this_readers = {shared[pair]: 1.0, column: -1.0}
                    self.constraints.append(_Constraint(at_least_this_readers, 0.0, 1.0))

    def _add_pairs(
        self, made: _ColumnsByLayout, read: _ColumnsByLayout
    ) -> dict[tuple[Layout, Layout], int]:
        """Adds a column for each pair of layouts: 1 if the tensor is made and read in those."""
        pairs = {(source, target): self._add_column(0.0) for source in made for target in read}
        for side, layouts in enumerate((made, read)):
            for layout, binaries in layouts.items():
                terms = {column: 1.0 for pair, column in pairs.items() if pair[side] == layout}
                terms |= dict.fromkeys(binaries, -1.0)
                self.constraints.append(_Constraint(terms, 0.0, 0.0))
        return pairs

    def _by_layout(self, node: PlanNode, layouts: list[Layout]) -> _ColumnsByLayout:
        """Groups a node's binaries by the layout that each of its strategies gives one tensor."""
        columns: defaultdict[Layout, list[int]] = defaultdict(list)
        for layout, column in zip(layouts, self.binaries[node], strict=True):
            columns[layout].append(column)
        return columns


def _add_rows(highs: Any, constraints: Sequence[_Constraint]) -> None:
    terms, lowers, uppers = zip(*constraints, strict=True)
    *starts, count = accumulate(map(len, terms), initial=0)
    columns = [column for row in terms for column in row]
    values = [value for row in terms for value in row.values()]
    highs.addRows(len(terms), lowers, uppers, count, starts, columns, values)


def _smallest(node: PlanNode) -> Strategy:
    return min(node.strategies, key=lambda strategy: strategy.bytes)
