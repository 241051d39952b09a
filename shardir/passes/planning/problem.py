"""The planning problem, as a graph. `problem_builder.py` makes it, and `solver.py` solves it.

Each node, a parameter or an op, has a few strategies. Each edge is a tensor, which costs a reshard
when the strategy that makes it and one that reads it have different layouts. A plan picks one
strategy for each node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardir.dialects.dist.layout import Layout
from shardir.passes.planning.variables import Variable


class Strategy(NamedTuple):
    """One way to run an op or to hold a parameter."""

    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    seconds: float = 0.0
    bytes: float = 0.0
    """A lower bound on what it adds to the step's peak memory."""


@dataclass(eq=False)
class PlanNode:
    """A parameter or an op. The first strategy adds no split to those that the user gave."""

    strategies: list[Strategy]
    count: int = 0
    """How many parameters or ops it stands for, since repeated layers share their nodes."""
    is_variable: bool = False
    """Whether the plan places it. The ops' layouts are left to `propagate`."""


Port = tuple[PlanNode, int]
"""A node, with the position of one of its operands or results."""


class PlanEdge(NamedTuple):
    """A tensor, from a node's result to the operands that read it, which may share a reshard."""

    source: Port
    readers: tuple[Port, ...]
    dtype: str
    is_gradient: bool


@dataclass
class Problem:
    """A whole program's graph, in which repeated layers appear once."""

    nodes: dict[Hashable, PlanNode] = field(default_factory=dict)
    """By a key that is equal for the counterparts in repeated layers."""
    edges: Counter[PlanEdge] = field(default_factory=Counter)
    variables: dict[Variable, PlanNode] = field(default_factory=dict)
    """The node of each variable that the plan places."""
