"""The sweeps that give a layout to each tensor of a function that has none."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.attention_masks import Masks
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.builder import expand
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.optim import GradientMarker, GradientOp, UpdateOp
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.resharding import traffic
from shardir.passes.sharding.casts import gradient_casts
from shardir.passes.sharding.cheapest import expansion_sends_less, improve_op
from shardir.passes.sharding.choice import OperandInfo, choose, fit, meet, refine
from shardir.passes.sharding.classes import weights_of
from shardir.passes.sharding.shifts import split_again
from shardir.passes.sharding.views import is_relabeling

ReducedLayout = Callable[[SSAValue, Layout], Layout]
"""Gives the layout that a partial value is best reduced to."""


class Sweeps:
    """Finds the layouts in three sweeps over a function. Nothing is retyped: the outcome is in `layouts`.

    1. Backwards, each value that will have to take some layout later notes it as its preferred layout.
    2. Forwards, each op takes the cheapest assignment for its operands.
    3. Backwards, a slice that all users take moves into the op that makes the value, up to arguments and state.
    """

    def __init__(self, function: FuncOp, mesh: Mesh, states: Mapping[str, Layout], reduce_to: ReducedLayout) -> None:
        self.function, self.mesh, self.states, self.reduce_to = function, mesh, states, reduce_to
        self.weights = weights_of(function)
        self.is_closed = not self.weights and all(tensor_of(arg).layout for arg in function.args if is_tensor(arg))
        """Whether every input has a layout already, and there is no weight whose layout its uses would decide."""
        self.layouts: dict[SSAValue, Layout] = {}
        self.assignments: dict[Operation, Assignment] = {}
        self.preferred: dict[SSAValue, Layout] = {}
        self.gradients: dict[SSAValue, Layout] = {}
        """The layout in which each gradient is wanted."""
        self.gradient_casts = gradient_casts(function.body.block)
        self.copies: defaultdict[SSAValue, frozenset[Layout]] = defaultdict(frozenset)
        """The layouts to which the ops so far reshard each value."""
        self.inferred: defaultdict[str, set[Layout]] = defaultdict(set)
        """For each state, the layouts in which the forward phase reads it."""

    def run(self) -> None:
        block = self.function.body.block
        for op in block.ops:
            if isinstance(op, LoadOp) and op.symbol in self.states:
                self.layouts[op.results[0]] = self.states[op.symbol]
        for op in reversed(block.ops):
            self._prefer(op)
        for op in list(block.ops):
            self._forward(op)
        for op in reversed(block.ops):
            self._backward(op)
        for arg in block.args:
            if is_tensor(arg) and tensor_of(arg).layout is None and (needs := self._needs(arg)):
                self.layouts[arg] = meet(needs)

    def layout(self, value: SSAValue) -> Layout:
        """A value with no layout yet counts as replicated, since any split can be sliced from that at no cost."""
        tensor = tensor_of(value)
        return self.layouts.get(value) or tensor.layout or Layout.replicated(self.mesh, tensor.shape)

    def reduced(self, value: SSAValue) -> Layout:
        layout = self.layout(value)
        return self.gradients.get(value) or (self.reduce_to(value, layout) if layout.partial else layout)

    def _prefer(self, op: Operation) -> None:
        """Notes the layouts that values will need later: a gradient needs its parameter's, and so do its terms."""
        if isinstance(op, GradientMarker):
            layout = tensor_of(op.results[0]).layout or self._parameter_layout(op)
            self.preferred[op.gradient] = self.gradients[op.gradient] = layout
        elif isinstance(op, ReshardOp) and op.operands[0].has_one_use():
            self.preferred[op.operands[0]] = self.layout(op.results[0])
        elif isinstance(op, AtenOp) and len(op.results) == 1 and (preferred := self.preferred.get(op.results[0])):
            rule = op.rule
            if rule.linear and not rule.reduced(0) and (found := fit(rule, self._operands(op), (preferred,))):
                pairs = zip(op.tensors, found.operands, strict=True)
                self.preferred |= {value: layout for value, layout in pairs if value.has_one_use()}

    def _parameter_layout(self, op: GradientMarker) -> Layout:
        if isinstance(op, UpdateOp):
            return self.layout(op.parameter)
        return self.states.get(op.symbol) or Layout.replicated(self.mesh, tensor_of(op.gradient).shape)

    def _forward(self, op: Operation) -> None:
        if not isinstance(op, RuledOp) or all(tensor_of(result).layout for result in op.results):
            return
        if isinstance(op, GradientOp):
            self.layouts[op.result] = self._parameter_layout(op)
            return
        operands = [self._operand(value, op) for value in op.tensors]
        if isinstance(op, UpdateOp):  # which runs in its parameter's layout, whatever the others' are
            replicated = [Layout.replicated(self.mesh, operand.layout.shape) for operand in operands[1:]]
            operands[1:] = [OperandInfo(layout, layout) for layout in replicated]
        preferred = tuple(map(self.preferred.get, op.results))
        chosen = choose(op.rule, self.mesh, tuple(operands), preferred, _is_sum(op.results[0].get_user_of_unique_use()))
        expands = _gathers(operands, chosen)
        if isinstance(op, AtenOp) and self.is_closed and all(map(_is_final, op.results)):
            chosen = self._cheapest(op, chosen)
            expands = expands and op.definition.expansion and expansion_sends_less(chosen, operands, preferred[0])
        if isinstance(op, AtenOp) and expands and (plainer := expand(op)):
            for emitted in plainer:
                self._forward(emitted)
            return
        self._assign(op, chosen)
        for value, operand, needed in zip(op.tensors, operands, chosen.operands, strict=True):
            if needed != operand.layout:
                self.copies[value] |= {needed}
        if op.name == "aten.slice":
            split_again(op.results[0], operands[0].layout, chosen.results[0])

    def _cheapest(self, op: AtenOp, chosen: Assignment) -> Assignment:
        """The exact cheapest assignment, for an op whose results no other op reads, so that all its costs are known."""
        copies = [self.copies[value] | {self.layout(value)} for value in op.tensors]
        targets = [self.preferred.get(result) for result in op.results]
        return improve_op(op, chosen, copies, targets, in_model=False)

    def _operand(self, value: SSAValue, op: RuledOp) -> OperandInfo:
        layout, reduced = self.layout(value), self.reduced(value)
        stays = False
        if layout.partial and layout.reduction == "sum" and value.has_one_use():
            stays = sum(map(_size, op.results)) <= _size(value) * (len(op.operands) if _is_sum(op) else 1)
            # A reduce-scatter is not put off, since it leaves the later ops less to compute.
            stays &= reduced.dims == layout.dims or _is_sum(op) or is_relabeling(op)
            # Under autocast, a gradient is accumulated and reduced in its parameter's dtype, as DDP does it.
            stays |= op in self.gradient_casts
        return OperandInfo(layout, reduced, stays, value in self.weights, self.copies.get(value, frozenset()))

    def _backward(self, op: Operation) -> None:
        if isinstance(op, LoadOp) and op.symbol not in self.states:
            self.inferred[op.symbol] |= self._needs(op.results[0], forward_only=True)
        if not isinstance(op, AtenOp) or (current := self.assignments.get(op)) is None:
            return
        needs = tuple(map(self._needs, op.results))
        if all(uses <= {result} for uses, result in zip(needs, current.results, strict=True)):
            return
        # A reshard costs the same before a view as after it, and before it the value's other views can share it.
        movable = is_relabeling(op) and len(needs[0]) == 1 and not current.carried
        if movable and (hoisted := fit(current.rule, self._operands(op), tuple(needs[0]))) and not hoisted.carried:
            return self._assign(op, hoisted)
        finer = refine(current, needs)
        if all(map(self._costs_no_more, op.tensors, current.operands, finer.operands)):
            self._assign(op, finer)

    def _costs_no_more(self, value: SSAValue, before: Layout, after: Layout) -> bool:
        layout = self.layout(value)
        if before == after or not traffic(layout.with_partial(()), after.with_partial(())):
            return True
        return value.has_one_use() and traffic(layout, after) <= traffic(layout, before)

    def _needs(self, value: SSAValue, forward_only: bool = False) -> frozenset[Layout]:
        uses = [use for use in value.uses if not forward_only or phase_of(use.operation) == Phase.FORWARD]
        return frozenset(need for use in uses for need in self._needs_of(use.operation, value))

    def _needs_of(self, op: Operation, value: SSAValue) -> list[Layout]:
        if _reads_whole_mask(op, value):
            return [self.layout(value)]
        if isinstance(op, RuledOp):
            found = self.assignments.get(op) or fit(op.rule, self._operands(op), tuple(map(self.layout, op.results)))
            assert found, "propagate has made every written result type reachable"
            return [layout for operand, layout in zip(op.tensors, found.operands, strict=True) if operand is value]
        if isinstance(op, ReshardOp):
            return [self.layout(op.results[0])]
        if isinstance(op, StoreOp):
            return [self.states[op.symbol]] if op.symbol in self.states else []
        return [self.layout(value).with_partial(())] if isinstance(op, ReturnOp | YieldOp) else [self.layout(value)]

    def _operands(self, op: RuledOp) -> tuple[Layout, ...]:
        return tuple(map(self.layout, op.tensors))

    def _assign(self, op: Operation, assignment: Assignment) -> None:
        self.assignments[op] = assignment
        self.layouts.update(zip(op.results, assignment.results, strict=True))


def _size(value: SSAValue) -> int:
    return tensor_of(value)._replace(layout=None).bytes


def _is_final(value: SSAValue) -> bool:
    """Whether a value is only returned, or only resharded to a written layout."""
    returned = all(isinstance(use.operation, ReturnOp) for use in value.uses)
    return returned or isinstance(value.get_user_of_unique_use(), ReshardOp)


def _reads_whole_mask(op: Operation, value: SSAValue) -> bool:
    """Ulysses needs all positions of the numbers that it compares, so computing only some gains nothing."""
    if not isinstance(op, AtenOp) or op.arg("context_parallel") != "ulysses":
        return False
    return any(value is each.by_query for each in Masks.of(op).comparisons)


def _is_sum(op: Operation | None) -> bool:
    """Whether an op is linear in several operands together, as add and cat are."""
    return isinstance(op, AtenOp) and any(len(group) > 1 for group in op.rule.linear)


def _gathers(operands: list[OperandInfo], chosen: Assignment) -> bool:
    """Whether some axis that splits an operand splits nothing as the op runs, so that it must be gathered."""
    kept = {axis for layout in chosen.operands for axis in layout.split_axes}
    return any(axis not in kept for operand in operands for axis in operand.reduced.split_axes)
