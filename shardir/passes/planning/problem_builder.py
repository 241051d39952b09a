"""Reading the planning problem off a program: its nodes, their strategies, and rough costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.experts import is_expert_op
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.blocks.stacks import CarryOutOp, Relay
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, layout_of, tensor_of
from shardir.dialects.module import mesh_of, states_of, steps_of
from shardir.dialects.offload import lies_on_host, offloaded
from shardir.dialects.optim import GradientOp, UpdateOp, marker_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of, op_seconds
from shardir.passes.dataflow import consumers
from shardir.passes.planning.candidates import layouts_for, splittable, ways_to_run
from shardir.passes.planning.layers import RepeatedLayers
from shardir.passes.planning.problem import PlanEdge, PlanNode, Port, Problem, Strategy
from shardir.passes.planning.variables import Variable
from shardir.passes.sharding.assignments import fit
from shardir.passes.sharding.classes import FactorClass, FactorClasses
from shardir.passes.sharding.experts import as_dispatched
from shardir.passes.sharding.views import is_view

_FP32_BYTES = ITEM_SIZES["f32"]


class ProblemBuilder:
    """Reads the problem off a propagated module, in which `axes` split no `free` variable."""

    def __init__(self, module: ModuleOp, free: Iterable[Variable], axes: Axes, zero: int) -> None:
        self.module = module
        self.free = set(free)
        self.axes = axes
        self.zero = zero
        self.options = options_of(module)
        self.offloaded = offloaded(module)
        self.cluster = cluster_of(module)
        self.states = states_of(module)
        self.classes = FactorClasses(steps_of(module))
        self.layers = RepeatedLayers(module)
        self.problem = Problem()
        self.sources: dict[SSAValue, Port] = {}
        self.readers: dict[SSAValue, list[Port]] = {}
        self.ops_seen: Counter[Hashable] = Counter()
        """How many ops of each kind each module has had so far."""
        self.splittable: set[FactorClass] = set()
        """The leaves that an axis may split in the current function."""
        self.returned_gradients: dict[Variable, GradientOp] = {}
        """The current function's gradients for an optimizer outside the program."""
        self.counts: dict[object, int] = {}
        """For each op of a stack, the number of layers that it stands for."""
        # `Strategy.bytes` must be a lower bound, and these keep fewer activations than are made.
        has_stages = mesh_of(module).size_for(AxisRole.PIPELINE) > 1
        saves_memory = self.options.sequence_parallel or self.options.recompute or has_stages
        self.counts_activations = not saves_memory and "activations" not in self.offloaded

    def build(self) -> Problem:
        for function in steps_of(self.module):
            self._add_function(function)
        for value, readers in self.readers.items():
            if source := self.sources.get(value):
                is_gradient = any(node.is_variable for node, _ in readers)
                edge = PlanEdge(source, tuple(readers), tensor_of(value).dtype, is_gradient)
                self.problem.edges[edge] += self.counts.get(value.owner, 1)
        return self.problem

    def _add_function(self, function: FuncOp) -> None:
        ops = function.body.block.ops
        stacks = Repetition(function.body.block).stack_of
        self.counts |= {op: stack.count for op, stack in stacks.items()}
        variables = _variables_of(function)
        self.returned_gradients = {op.symbol: op for op in ops if isinstance(op, GradientOp)}
        free_values = (value for value, variable in variables.items() if variable in self.free)
        free_dims = (dim for value in free_values for dim in self.classes.leaves(value))
        self.splittable = {leaf for dim in free_dims for leaf in splittable(dim)}
        for value, variable in variables.items():
            self._add_variable(value, variable)
        for op in ops:
            if not isinstance(op, LoadOp) and phase_of(op) != Phase.UPDATE:
                self._add_op(op)

    def _node(self, key: Hashable, strategies: list[Strategy], op: object) -> PlanNode:
        """Returns the node under `key`, which is made if it is new, and counts `op` as a use."""
        node = self.problem.nodes.setdefault(key, PlanNode(strategies))
        node.count += self.counts.get(op, 1)
        return node

    # Parameters and arguments

    def _add_variable(self, value: SSAValue, variable: Variable) -> None:
        users = (use.operation for use in value.uses)
        update = next((op for op in users if isinstance(op, UpdateOp)), None)
        node = self.problem.variables.get(variable) or self._variable_node(value, variable, update)
        self.sources[value] = node, 0
        # The node also reads the gradient, which must arrive in the same layout for the update.
        marker = marker_of(update) if update else self.returned_gradients.get(variable)
        if marker:
            self.readers.setdefault(marker.gradient, []).append((node, 0))

    def _variable_node(
        self, value: SSAValue, variable: Variable, update: UpdateOp | None
    ) -> PlanNode:
        state = self.states[variable] if isinstance(variable, str) else None
        is_free = variable in self.free
        axes = self.axes if is_free else ()
        if state:  # splitting state over a data axis is ZeRO's job
            axes = [axis for axis in axes if not axis.splits_batch]
        layouts = layouts_for(layout_of(value), self.classes.leaves(value), axes)
        dtype = tensor_of(value).dtype
        strategies = [self._holding(layout, dtype, state, update) for layout in layouts]
        name = self.layers.folded(variable) if isinstance(variable, str) else variable
        node = self._node((name, *strategies), strategies, value.owner)
        node.is_variable = is_free
        if is_free:
            self.problem.variables[variable] = node
        return node

    def _holding(
        self, layout: Layout, dtype: str, state: StateOp | None, update: UpdateOp | None
    ) -> Strategy:
        """Returns what it costs to keep a tensor in a layout, and to update it there."""
        size = ITEM_SIZES[dtype]
        zero_share = 1 / _zero_ranks(layout, self.options.zero_group) if self.zero else 1
        is_split_by_zero = self.zero == 3 and state is not None and state.role == "parameter"
        # These are the bytes for one element.
        held = size * zero_share if is_split_by_zero else size
        if state and lies_on_host(state.role, self.offloaded):
            held = 0
        accessed = 0.0
        if update or (state and state.symbol in self.returned_gradients):
            masters = 1 if size < _FP32_BYTES else 0
            optimizer_state = _FP32_BYTES * (_moments(update) + masters) * zero_share
            held += 0 if lies_on_host("moment", self.offloaded) else optimizer_state
            # The update reads and writes its state and the parameter, and reads the gradient.
            accessed = 2 * optimizer_state + 3 * size * zero_share
        elements = layout.largest_shard
        seconds = accessed * elements / self.cluster.memory_bandwidth
        return Strategy((layout,), (layout,), seconds, held * elements)

    # Ops

    def _add_op(self, op: Operation) -> None:
        tensors = [value for value in op.operands if is_tensor(value)]
        operands = tuple(map(layout_of, tensors))
        results = tuple(map(layout_of, op.results))
        has_rule = isinstance(op, AtenOp | ConstrainOp | Relay)
        if has_rule and (base := fit(op.rule, operands, results)):
            node = self._op_node(op, base)
        elif isinstance(op, CarryOutOp):
            node, _ = self.sources[op.carry_in.result]
        elif isinstance(op, ExchangeOp):
            node = self._node(op, [Strategy(op.operand_layouts(), results)], op)
        else:  # a written reshard, a store or a return, which takes its operands as they were
            reduced = tuple(layout.with_partial(()) for layout in operands)
            node = self._node(op, [Strategy(results or reduced, results)], op)
        self.sources |= {value: (node, index) for index, value in enumerate(op.results)}
        for index, value in enumerate(tensors):
            self.readers.setdefault(value, []).append((node, index))

    def _op_node(self, op: RuledOp, base: Assignment) -> PlanNode:
        """Returns an op's node. The n-th op of a kind shares one with the n-th of other layers."""
        pending = self._partial_axes(op.tensors)
        ways = ways_to_run(base, self.classes.factors[op], self.splittable, self.axes, pending)
        if isinstance(op, ConstrainOp):
            admits = op.constraint_on(base.mesh).admits
            ways = tuple(
                way for way in ways if way.carried == base.carried and admits(*way.results)
            )
        origin = origin_of(op)
        kind = origin.phase, op.name, ways
        self.ops_seen[origin.module, kind] += 1
        key = self.layers.folded(origin.module), kind, self.ops_seen[origin.module, kind]
        if key in self.problem.nodes:
            return self._node(key, [], op)
        return self._node(key, [self._running(op, way.operands, way.results) for way in ways], op)

    def _partial_axes(self, operands: Iterable[SSAValue]) -> frozenset[str]:
        """Returns the axes on which an operand with no other user may arrive as a partial sum."""
        ports = [self.sources[x] for x in operands if x in self.sources and x.has_one_use()]
        layouts = [strategy.results[index] for node, index in ports for strategy in node.strategies]
        return frozenset(axis.name for layout in layouts for axis in layout.partial)

    def _running(
        self, op: RuledOp, operands: tuple[Layout, ...], results: tuple[Layout, ...]
    ) -> Strategy:
        """Returns what it costs to run an op in some layouts, and to keep what backward needs."""
        if is_expert_op(op):
            operands, results = as_dispatched(op.rule, operands, results)
        saved_bytes = 0
        if self.counts_activations and phase_of(op) == Phase.FORWARD and not is_view(op):
            for value, layout in zip(op.results, results, strict=True):
                if _is_saved(value):
                    saved_bytes += tensor_of(value)._replace(layout=layout).max_bytes
        seconds = (
            0 if isinstance(op, Relay) else op_seconds(op, self.cluster, (*operands, *results))
        )
        return Strategy(operands, results, seconds, saved_bytes)


def _variables_of(function: FuncOp) -> Mapping[SSAValue, Variable]:
    """Returns the tensor arguments, and the loads that the forward or backward phase reads."""
    variables: dict[SSAValue, Variable] = {}
    for argument in function.args:
        if is_tensor(argument):
            variables[argument] = function.sym_name.data, argument.index
    for op in function.body.block.ops:
        if isinstance(op, LoadOp) and any(phase_of(user) != Phase.UPDATE for user in consumers(op)):
            variables[op.results[0]] = op.symbol
    return variables


def _moments(update: UpdateOp | None) -> int:
    """Returns how many tensors of the parameter's shape the optimizer keeps."""
    if update is None:
        return 2  # an optimizer outside the program is taken to be like Adam
    return len([slot for slot in update.slots.values() if tensor_of(slot).shape])


def _is_saved(value: SSAValue) -> bool:
    """Returns whether the backward phase reads a value, or a view of it."""
    users = [use.operation for use in value.uses]
    return any(
        phase_of(op) == Phase.BACKWARD or (is_view(op) and _is_saved(op.results[0])) for op in users
    )


def _zero_ranks(layout: Layout, group: int | None) -> int:
    """Returns among how many ranks ZeRO shares a tensor that is laid out so."""
    copies = math.prod(axis.size for axis in layout.replica_axes if axis.has_role(AxisRole.ZERO))
    return min(copies, group or copies)
