"""The planning problem: a few options for each parameter and op, and what it costs when neighbours disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue, Use

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import DATA_AXES
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, layout_of, tensor_of
from shardir.dialects.module import mesh_of, states_of, steps_of
from shardir.dialects.optim import UpdateOp
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of, op_seconds
from shardir.passes.planning.candidates import layouts_for, splittable, ways_to_run
from shardir.passes.planning.layers import Layers
from shardir.passes.sharding.choice import fit
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.views import is_view

Variable = str | tuple[str, int]
"""What a plan places: a state by its name, or an argument by its function and position."""


class Option(NamedTuple):
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    seconds: float = 0.0
    bytes: float = 0.0
    """That it adds to the step's peak, at the least."""


@dataclass(eq=False)
class Node:
    """A parameter or an op, or all its twins in repeated layers. The first option splits nothing more."""

    options: list[Option]
    count: int = 0
    is_variable: bool = False


Port = tuple[Node, int]


class Edge(NamedTuple):
    """A tensor, from a node's result to the operands that read it. Readers share a reshard when they can."""

    source: Port
    readers: tuple[Port, ...]
    dtype: str
    is_gradient: bool


@dataclass
class Problem:
    nodes: dict[Hashable, Node] = field(default_factory=dict)
    edges: Counter[Edge] = field(default_factory=Counter)
    variables: dict[Variable, Node] = field(default_factory=dict)


class ProblemBuilder:
    """Reads the problem off a propagated module, in which the `free` variables are still whole along `axes`."""

    def __init__(self, module: ModuleOp, free: Iterable[Variable], axes: Axes, zero: int) -> None:
        self.module, self.free, self.axes, self.zero = module, set(free), axes, zero
        self.cluster, self.states = cluster_of(module), states_of(module)
        self.classes, self.layers = FactorClasses(steps_of(module)), Layers(module)
        self.problem = Problem()
        self.sources: dict[SSAValue, Port] = {}
        self.readers: dict[SSAValue, list[Port]] = {}
        self.wanted: set[FactorClass] = set()
        self.twins: Counter[Hashable] = Counter()
        # Each of these keeps fewer activations than the forward phase makes, and `Option.bytes` is a lower bound.
        options = options_of(module)
        saves_memory = options.sequence_parallel or bool(options.recompute)
        self.counts_activations = not saves_memory and mesh_of(module).size_of("pp") == 1

    def build(self) -> Problem:
        for function in steps_of(self.module):
            variables = dict(_variables_of(function))
            dims = (dim for value, name in variables.items() if name in self.free for dim in self.classes.leaves(value))
            self.wanted = {leaf for leaves in dims for leaf in splittable(leaves)}
            for value, name in variables.items():
                self._add_variable(value, name)
            for op in function.body.block.ops:
                if not isinstance(op, LoadOp) and origin_of(op).phase != "update":
                    self._add_op(op)
        for value, readers in self.readers.items():
            if source := self.sources.get(value):
                is_gradient = any(node.is_variable for node, _ in readers)
                self.problem.edges[Edge(source, tuple(readers), tensor_of(value).dtype, is_gradient)] += 1
        return self.problem

    def _add_variable(self, value: SSAValue, name: Variable) -> None:
        state = self.states[name] if isinstance(name, str) else None
        axes = [axis for axis in self.axes if name in self.free and not (state and axis.name in DATA_AXES)]
        update = next((use.operation for use in value.uses if isinstance(use.operation, UpdateOp)), None)
        layouts = layouts_for(layout_of(value), self.classes.leaves(value), axes)
        options = [self._holding(layout, tensor_of(value).dtype, state, update) for layout in layouts]
        if (node := self.problem.variables.get(name)) is None:
            node = self._node((self.layers.folded(name) if isinstance(name, str) else name, *options), options)
            node.is_variable = name in self.free
            self.problem.variables |= {name: node} if name in self.free else {}
        self.sources[value] = node, 0
        if update:
            self.readers.setdefault(update.gradient, []).append((node, 0))

    def _holding(self, layout: Layout, dtype: str, state: StateOp | None, update: UpdateOp | None) -> Option:
        """What it costs to keep a tensor in a layout, and to update it there."""
        share, size = 1 / layout.mesh.size_of("dp"), ITEM_SIZES[dtype]
        own = size * (share if self.zero == 3 and state and state.role == "parameter" else 1)
        moments = sum(bool(tensor_of(slot).shape) for slot in update.slots.values()) if update else 0
        slots = (4 * (moments + (size < 4)) if update else 0) * (share if self.zero else 1)
        moved = 2 * slots + 3 * size * (share if self.zero else 1) if update else 0
        elements = layout.largest_shard
        return Option((layout,), (layout,), moved * elements / self.cluster.memory_bandwidth, (own + slots) * elements)

    def _add_op(self, op: Operation) -> None:
        tensors = [value for value in op.operands if is_tensor(value)]
        operands, results = tuple(map(layout_of, tensors)), tuple(map(layout_of, op.results))
        if isinstance(op, AtenOp) and (base := fit(op.rule, operands, results)):
            ways = ways_to_run(base, self.classes.factors[op], self.wanted, self.axes, self._pending(tensors))
            module, phase = origin_of(op).module, origin_of(op).phase
            self.twins[kind := (module, phase, op.name, ways)] += 1
            key = self.layers.folded(module), *kind[1:], self.twins[kind]
            options = [] if key in self.problem.nodes else [self._running(op, w.operands, w.results) for w in ways]
        else:  # a written reshard, a store or a return, which takes its operands as they were
            key, options = op, [Option(results or tuple(layout.with_partial(()) for layout in operands), results)]
        node = self._node(key, options)
        self.sources |= {value: (node, index) for index, value in enumerate(op.results)}
        for index, value in enumerate(tensors):
            self.readers.setdefault(value, []).append((node, index))

    def _pending(self, tensors: list[SSAValue]) -> frozenset[str]:
        """The axes on which an operand may arrive as a partial sum that serves nothing else."""
        ports = (self.sources[value] for value in tensors if value in self.sources and value.has_one_use())
        return frozenset(a.name for node, i in ports for option in node.options for a in option.results[i].partial)

    def _running(self, op: AtenOp, operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> Option:
        kept = self.counts_activations and origin_of(op).phase == "forward" and not is_view(op)
        saved = [
            tensor_of(v)._replace(layout=layout)
            for v, layout in zip(op.results, results, strict=True)
            if kept and _is_saved(v)
        ]
        seconds = op_seconds(op, self.cluster, (*operands, *results))
        return Option(operands, results, seconds, sum(tensor.bytes for tensor in saved))

    def _node(self, key: Hashable, options: list[Option]) -> Node:
        node = self.problem.nodes.setdefault(key, Node(options))
        node.count += 1
        return node


def _variables_of(function: FuncOp) -> Mapping[SSAValue, Variable]:
    arguments = {arg: (function.sym_name.data, arg.index) for arg in function.args if is_tensor(arg)}
    loads = (op for op in function.body.block.ops if isinstance(op, LoadOp))
    return {**arguments, **{op.results[0]: op.symbol for op in loads if any(map(_computes, op.results[0].uses))}}


def _computes(use: Use) -> bool:
    return origin_of(use.operation).phase != "update"


def _is_saved(value: SSAValue) -> bool:
    users = [use.operation for use in value.uses]
    return any(origin_of(op).phase == "backward" or (is_view(op) and _is_saved(op.results[0])) for op in users)
