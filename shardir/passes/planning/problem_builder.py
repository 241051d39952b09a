"""Reading the planning problem off a program."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.experts import is_expert_op
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, layout_of, tensor_of
from shardir.dialects.module import mesh_of, states_of, steps_of
from shardir.dialects.optim import GradientOp, UpdateOp, marker_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of, op_seconds
from shardir.passes.planning.candidates import layouts_for, splittable, ways_to_run
from shardir.passes.planning.layers import Layers
from shardir.passes.planning.problem import Edge, PlanNode, Port, Problem, Strategy, Variable
from shardir.passes.sharding.choice import fit
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.experts import as_dispatched
from shardir.passes.sharding.views import is_view


class ProblemBuilder:
    """Reads the problem off a propagated module, in which the `free` variables are still replicated along `axes`."""

    def __init__(self, module: ModuleOp, free: Iterable[Variable], axes: Axes, zero: int) -> None:
        self.module, self.free, self.axes, self.zero = module, set(free), axes, zero
        self.cluster, self.states = cluster_of(module), states_of(module)
        self.classes, self.layers = FactorClasses(steps_of(module)), Layers(module)
        self.problem = Problem()
        self.sources: dict[SSAValue, Port] = {}
        self.readers: dict[SSAValue, list[Port]] = {}
        self.splittable: set[FactorClass] = set()
        self.seen: Counter[Hashable] = Counter()
        # `Strategy.bytes` must be a lower bound, and these features keep fewer activations than the program makes.
        options = options_of(module)
        saves_memory = options.sequence_parallel or bool(options.recompute)
        self.counts_activations = not saves_memory and mesh_of(module).size_for(AxisRole.PIPELINE) == 1

    def build(self) -> Problem:
        for function in steps_of(self.module):
            self._add_function(function)
        for value, readers in self.readers.items():
            if source := self.sources.get(value):
                is_gradient = any(node.is_variable for node, _ in readers)
                self.problem.edges[Edge(source, tuple(readers), tensor_of(value).dtype, is_gradient)] += 1
        return self.problem

    def _add_function(self, function: FuncOp) -> None:
        variables = _variables_of(function)
        self._markers: dict[Variable, GradientOp] = {
            op.symbol: op for op in function.body.block.ops if isinstance(op, GradientOp)
        }
        free_dims = [
            dim for value, name in variables.items() if name in self.free for dim in self.classes.leaves(value)
        ]
        self.splittable = {leaf for leaves in free_dims for leaf in splittable(leaves)}
        for value, name in variables.items():
            self._add_variable(value, name)
        for op in function.body.block.ops:
            if not isinstance(op, LoadOp) and phase_of(op) != Phase.UPDATE:
                self._add_op(op)

    def _add_variable(self, value: SSAValue, name: Variable) -> None:
        """A parameter's node also reads its gradient, which must arrive in the same layout for the update."""
        update = next((use.operation for use in value.uses if isinstance(use.operation, UpdateOp)), None)
        node = self.problem.variables.get(name) or self._variable_node(value, name, update)
        self.sources[value] = node, 0
        if marker := marker_of(update) if update else self._markers.get(name):
            self.readers.setdefault(marker.gradient, []).append((node, 0))

    def _variable_node(self, value: SSAValue, name: Variable, update: UpdateOp | None) -> PlanNode:
        state = self.states[name] if isinstance(name, str) else None
        axes = [axis for axis in self.axes if name in self.free and not (state and axis.splits_batch)]
        layouts = layouts_for(layout_of(value), self.classes.leaves(value), axes)
        strategies = [self._holding(layout, tensor_of(value).dtype, state, update) for layout in layouts]
        shared_name = self.layers.folded(name) if isinstance(name, str) else name
        node = self._node((shared_name, *strategies), strategies)
        node.is_variable = name in self.free
        if node.is_variable:
            self.problem.variables[name] = node
        return node

    def _holding(self, layout: Layout, dtype: str, state: StateOp | None, update: UpdateOp | None) -> Strategy:
        """What it costs to keep a tensor in a layout, and to update it there. The sums are for one element."""
        size, zero_share = (
            ITEM_SIZES[dtype],
            1 / _zero_ranks(layout, options_of(self.module).zero_group) if self.zero else 1,
        )
        is_split_by_zero = self.zero == 3 and state is not None and state.role == "parameter"
        held, traffic = size * (zero_share if is_split_by_zero else 1), 0.0
        if update or (state and state.symbol in self._markers):
            # An optimizer outside the program is taken to be like Adam.
            moments = sum(bool(tensor_of(slot).shape) for slot in update.slots.values()) if update else 2
            has_master = size < 4
            optimizer_state = 4 * (moments + has_master) * zero_share
            held += optimizer_state
            # The update reads and writes its state and the parameter, and reads the gradient.
            traffic = 2 * optimizer_state + 3 * size * zero_share
        elements = layout.largest_shard
        return Strategy((layout,), (layout,), traffic * elements / self.cluster.memory_bandwidth, held * elements)

    def _add_op(self, op: Operation) -> None:
        tensors = [value for value in op.operands if is_tensor(value)]
        operands, results = tuple(map(layout_of, tensors)), tuple(map(layout_of, op.results))
        if isinstance(op, AtenOp) and (base := fit(op.rule, operands, results)):
            node = self._op_node(op, base)
        else:  # a written reshard, a store or a return, which takes its operands as they were
            reduced = tuple(layout.with_partial(()) for layout in operands)
            node = self._node(op, [Strategy(results or reduced, results)])
        self.sources |= {value: (node, index) for index, value in enumerate(op.results)}
        for index, value in enumerate(tensors):
            self.readers.setdefault(value, []).append((node, index))

    def _op_node(self, op: AtenOp, base: Assignment) -> PlanNode:
        """The n-th op of a kind in one layer shares its node with the n-th of that kind in the other layers."""
        ways = ways_to_run(base, self.classes.factors[op], self.splittable, self.axes, self._partial_axes(op.tensors))
        module, kind = origin_of(op).module, (origin_of(op).phase, op.name, ways)
        self.seen[module, kind] += 1
        key = self.layers.folded(module), kind, self.seen[module, kind]
        is_new = key not in self.problem.nodes
        return self._node(key, [self._running(op, way.operands, way.results) for way in ways] if is_new else [])

    def _partial_axes(self, operands: Iterable[SSAValue]) -> frozenset[str]:
        """The axes along which an operand with no other user may arrive as a partial sum."""
        ports = [self.sources[value] for value in operands if value in self.sources and value.has_one_use()]
        layouts = [strategy.results[index] for node, index in ports for strategy in node.strategies]
        return frozenset(axis.name for layout in layouts for axis in layout.partial)

    def _running(self, op: AtenOp, operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> Strategy:
        """What it costs to run an op in some layouts, and to keep its results for the backward pass."""
        if is_expert_op(op):
            operands, results = as_dispatched(op.rule, operands, results)
        saved_bytes = 0
        if self.counts_activations and phase_of(op) == Phase.FORWARD and not is_view(op):
            saved = [(value, layout) for value, layout in zip(op.results, results, strict=True) if _is_saved(value)]
            saved_bytes = sum(tensor_of(value)._replace(layout=layout).max_bytes for value, layout in saved)
        return Strategy(operands, results, op_seconds(op, self.cluster, (*operands, *results)), saved_bytes)

    def _node(self, key: Hashable, strategies: list[Strategy]) -> PlanNode:
        node = self.problem.nodes.setdefault(key, PlanNode(strategies))
        node.count += 1
        return node


def _variables_of(function: FuncOp) -> Mapping[SSAValue, Variable]:
    """The tensor arguments, and the loads of state that the forward or backward pass reads."""
    variables: dict[SSAValue, Variable] = {}
    variables |= {arg: (function.sym_name.data, arg.index) for arg in function.args if is_tensor(arg)}
    for op in function.body.block.ops:
        if isinstance(op, LoadOp) and any(phase_of(use.operation) != Phase.UPDATE for use in op.results[0].uses):
            variables[op.results[0]] = op.symbol
    return variables


def _is_saved(value: SSAValue) -> bool:
    """Whether the backward pass reads a value, or a view of it."""
    users = [use.operation for use in value.uses]
    return any(phase_of(op) == Phase.BACKWARD or (is_view(op) and _is_saved(op.results[0])) for op in users)


def _zero_ranks(layout: Layout, group: int | None) -> int:
    """Among how many ranks ZeRO shares a tensor that is laid out so."""
    copies = math.prod(axis.size for axis in layout.replica_axes if axis.has_role(AxisRole.ZERO))
    return min(copies, group or copies)
