"""The planning problem as an integer program, for HiGHS.

Each node has a binary variable for each strategy, and exactly one of them is 1. Each reader of a tensor has a variable
for each pair of layouts (made in, read in), whose sums must equal the binaries on both sides. That linearises the
reshard's cost, and keeps the relaxation tight. A reshard is paid for once, however many readers use it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardir.dialects.dist.layout import Layout
from shardir.passes.cost import Cluster, reshard_seconds
from shardir.passes.planning.problem import Edge, PlanNode, Problem, Strategy

_MICROSECONDS = 1e6
_TIE = 1e-3
"""In microseconds: of two equal plans, the one that splits less wins."""

_Columns = dict[Layout, list[int]]
"""For each layout, the binaries of the strategies that have it."""


class Solution(NamedTuple):
    picks: dict[PlanNode, Strategy]
    timed_out: bool

    @property
    def bytes(self) -> float:
        return sum(node.count * strategy.bytes for node, strategy in self.picks.items())


class _Row(NamedTuple):
    """A constraint: `low <= sum(coefficient * column) <= high`."""

    coefficients: dict[int, float]
    low: float
    high: float


class Solver:
    def __init__(self, problem: Problem, cluster: Cluster, time_limit: float) -> None:
        self.cluster, self.time_limit = cluster, time_limit
        self.costs: list[float] = []
        """The objective's coefficient for each column. All columns lie between 0 and 1."""
        self.rows: list[_Row] = []
        self.binaries = {node: self._add_node(node) for node in problem.nodes.values()}
        for edge, count in problem.edges.items():
            self._add_edge(edge, count)

    @property
    def least_bytes(self) -> float:
        return sum(node.count * _smallest(node).bytes for node in self.binaries)

    def solve(self, budget: float) -> Solution:
        """The fastest picks within a budget of bytes, which is raised if nothing meets it."""
        import highspy  # it takes longer to load than the rest of shardir-opt

        highs = highspy.Highs()
        settings = {"output_flag": False, "threads": 1, "mip_rel_gap": 1e-6, "time_limit": float(self.time_limit)}
        for name, value in settings.items():
            highs.setOptionValue(name, value)
        count = len(self.costs)
        highs.addCols(count, self.costs, [0.0] * count, [1.0] * count, 0, [], [], [])
        for coefficients, low, high in (*self.rows, self._memory_row(budget)):
            highs.addRow(low, high, len(coefficients), list(coefficients), list(coefficients.values()))
        for _, column, _ in self._strategies():
            highs.changeColIntegrality(column, highspy.HighsVarType.kInteger)
        highs.run()

        solution = highs.getSolution()
        if not solution.value_valid:
            return Solution({node: _smallest(node) for node in self.binaries}, timed_out=True)
        values = list(solution.col_value)
        picks = {node: strategy for node, column, strategy in self._strategies() if values[column] > 0.5}
        return Solution(picks, timed_out=highs.getModelStatus() == highspy.HighsModelStatus.kTimeLimit)

    def _memory_row(self, budget: float) -> _Row:
        """In fractions of the budget, since counts of bytes would be too large for the solver's tolerances."""
        budget = max(budget, self.least_bytes * (1 + 1e-6), 1.0)
        sizes = {column: node.count * strategy.bytes for node, column, strategy in self._strategies()}
        return _Row({column: size / budget for column, size in sizes.items() if size}, 0.0, 1.0)

    def _strategies(self) -> Iterator[tuple[PlanNode, int, Strategy]]:
        """Every strategy, with its node and its column."""
        for node, columns in self.binaries.items():
            for column, strategy in zip(columns, node.strategies, strict=True):
                yield node, column, strategy

    def _column(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def _add_node(self, node: PlanNode) -> list[int]:
        costs = (strategy.seconds * _MICROSECONDS + _TIE * bool(i) for i, strategy in enumerate(node.strategies))
        columns = [self._column(node.count * cost) for cost in costs]
        self.rows.append(_Row(dict.fromkeys(columns, 1.0), 1.0, 1.0))
        return columns

    def _add_edge(self, edge: Edge, count: int) -> None:
        node, result = edge.source
        made = self._by_layout(node, [strategy.results[result] for strategy in node.strategies])
        reshards: dict[tuple[Layout, Layout], int] = {}  # columns that are 1 if any reader needs that reshard
        for reader, operand in dict.fromkeys(edge.readers):
            read = self._by_layout(reader, [strategy.operands[operand] for strategy in reader.strategies])
            for pair, column in self._add_pairs(made, read).items():
                cost = count * _MICROSECONDS * reshard_seconds(*pair, edge.dtype, self.cluster, edge.is_gradient)
                if len(edge.readers) == 1:
                    self.costs[column] = cost
                elif cost:
                    if pair not in reshards:
                        reshards[pair] = self._column(cost)
                    self.rows.append(_Row({reshards[pair]: 1.0, column: -1.0}, 0.0, 1.0))

    def _add_pairs(self, made: _Columns, read: _Columns) -> dict[tuple[Layout, Layout], int]:
        """A column for each pair of layouts, which is 1 if the tensor is made in the first and read in the second."""
        pairs = {(source, target): self._column(0.0) for source in made for target in read}
        for side, layouts in enumerate((made, read)):
            for layout, binaries in layouts.items():
                with_layout = {column: 1.0 for pair, column in pairs.items() if pair[side] == layout}
                self.rows.append(_Row(with_layout | dict.fromkeys(binaries, -1.0), 0.0, 0.0))
        return pairs

    def _by_layout(self, node: PlanNode, layouts: list[Layout]) -> _Columns:
        columns: defaultdict[Layout, list[int]] = defaultdict(list)
        for layout, column in zip(layouts, self.binaries[node], strict=True):
            columns[layout].append(column)
        return columns


def _smallest(node: PlanNode) -> Strategy:
    return min(node.strategies, key=lambda strategy: strategy.bytes)
