"""The sweeps that give a layout to each tensor of a function that has none."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.builder import expand
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.optim import UpdateOp
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.resharding import traffic
from shardir.passes.sharding.choice import Offer, choose, fit, meet, refine
from shardir.passes.sharding.classes import weights_of
from shardir.passes.sharding.views import is_relabeling

Settle = Callable[[SSAValue, Layout], Layout]
"""The layout in which a partial value is best reduced."""


class Sweeps:
    """Forwards, each op takes the cheapest assignment for its operands. Backwards, slices sink into the ops
    that feed them, up to the arguments and the state. Nothing is retyped: the outcome is in `layouts`.
    """

    def __init__(self, function: FuncOp, mesh: Mesh, states: Mapping[str, Layout], settle: Settle) -> None:
        self.function, self.mesh, self.states, self.settle = function, mesh, states, settle
        self.weights = weights_of(function)
        self.layouts: dict[SSAValue, Layout] = {}
        self.assignments: dict[Operation, Assignment] = {}
        self.wishes: dict[SSAValue, Layout] = {}
        self.gradients: dict[SSAValue, Layout] = {}
        self.ready: defaultdict[SSAValue, frozenset[Layout]] = defaultdict(frozenset)
        self.inferred: defaultdict[str, set[Layout]] = defaultdict(set)
        """For each state, the layouts in which the forward phase reads it."""

    def run(self) -> None:
        block = self.function.body.block
        for op in block.ops:
            if isinstance(op, LoadOp) and op.symbol in self.states:
                self.layouts[op.results[0]] = self.states[op.symbol]
        for op in reversed(block.ops):
            self._wish(op)
        for op in list(block.ops):
            self._forward(op)
        for op in reversed(block.ops):
            self._backward(op)
        for arg in block.args:
            if is_tensor(arg) and tensor_of(arg).layout is None and (needs := self._needs(arg)):
                self.layouts[arg] = meet(needs)

    def layout(self, value: SSAValue) -> Layout:
        """What is undecided counts as replicated, since any slice of that is free."""
        tensor = tensor_of(value)
        return self.layouts.get(value) or tensor.layout or Layout.replicated(self.mesh, tensor.shape)

    def settled(self, value: SSAValue) -> Layout:
        layout = self.layout(value)
        return self.gradients.get(value) or (self.settle(value, layout) if layout.partial else layout)

    def _wish(self, op: Operation) -> None:
        """A gradient will have to take its parameter's layout, and so will what it is a mere sum or view of."""
        if isinstance(op, UpdateOp):
            layout = tensor_of(op.results[0]).layout or self.layout(op.parameter)
            self.wishes[op.gradient] = self.gradients[op.gradient] = layout
        elif isinstance(op, ReshardOp) and op.operands[0].has_one_use():
            self.wishes[op.operands[0]] = self.layout(op.results[0])
        elif isinstance(op, AtenOp) and len(op.results) == 1 and (wish := self.wishes.get(op.results[0])):
            rule = op.rule
            if rule.linear and not rule.reduced(0) and (found := fit(rule, self._operands(op), (wish,))):
                pairs = zip(op.tensors, found.operands, strict=True)
                self.wishes |= {value: layout for value, layout in pairs if value.has_one_use()}

    def _forward(self, op: Operation) -> None:
        if not isinstance(op, RuledOp) or all(tensor_of(result).layout for result in op.results):
            return
        rule, operands = op.rule, op.tensors
        offers = [self._offer(value, op) for value in operands]
        if isinstance(op, UpdateOp):
            wholes = [Layout.replicated(self.mesh, offer.layout.shape) for offer in offers[1:]]
            offers[1:] = [Offer(whole, whole) for whole in wholes]
        wishes = tuple(map(self.wishes.get, op.results))
        chosen = choose(rule, self.mesh, tuple(offers), wishes, _is_sum(op.results[0].get_user_of_unique_use()))
        if isinstance(op, AtenOp) and _gathers(offers, chosen) and (plainer := expand(op)):
            for emitted in plainer:
                self._forward(emitted)
            return
        self._assign(op, chosen)
        for value, offer, needed in zip(operands, offers, chosen.operands, strict=True):
            if needed != offer.layout:
                self.ready[value] |= {needed}

    def _offer(self, value: SSAValue, op: RuledOp) -> Offer:
        layout, settled = self.layout(value), self.settled(value)
        stays = False
        if layout.partial and layout.reduction == "sum" and value.has_one_use():
            stays = sum(map(_size, op.results)) <= _size(value) * (len(op.operands) if _is_sum(op) else 1)
            # A reduce-scatter comes as early as it can, since all that follows it has less to do.
            stays &= settled.dims == layout.dims or _is_sum(op) or is_relabeling(op)
        return Offer(layout, settled, stays, value in self.weights, self.ready.get(value, frozenset()))

    def _backward(self, op: Operation) -> None:
        if isinstance(op, LoadOp) and op.symbol not in self.states:
            self.inferred[op.symbol] |= self._needs(op.results[0], forward_only=True)
        if not isinstance(op, AtenOp) or (current := self.assignments.get(op)) is None:
            return
        needs = tuple(map(self._needs, op.results))
        if all(uses <= {result} for uses, result in zip(needs, current.results, strict=True)):
            return
        # Above a view, a reshard costs the same, and the other views of that value can share it.
        movable = is_relabeling(op) and len(needs[0]) == 1 and not current.carried
        if movable and (hoisted := fit(current.rule, self._operands(op), tuple(needs[0]))) and not hoisted.carried:
            return self._assign(op, hoisted)
        finer = refine(current, needs)
        if all(map(self._is_no_dearer, op.tensors, current.operands, finer.operands)):
            self._assign(op, finer)

    def _is_no_dearer(self, value: SSAValue, before: Layout, after: Layout) -> bool:
        layout = self.layout(value)
        if before == after or not traffic(layout.with_partial(()), after.with_partial(())):
            return True
        return value.has_one_use() and traffic(layout, after) <= traffic(layout, before)

    def _needs(self, value: SSAValue, forward_only: bool = False) -> frozenset[Layout]:
        uses = [use for use in value.uses if not forward_only or origin_of(use.operation).phase == "forward"]
        return frozenset(need for use in uses for need in self._needs_of(use.operation, value))

    def _needs_of(self, op: Operation, value: SSAValue) -> list[Layout]:
        if isinstance(op, RuledOp):
            found = self.assignments.get(op) or fit(op.rule, self._operands(op), tuple(map(self.layout, op.results)))
            assert found, "propagate has made every written result type reachable"
            return [layout for operand, layout in zip(op.tensors, found.operands, strict=True) if operand is value]
        if isinstance(op, ReshardOp):
            return [self.layout(op.results[0])]
        if isinstance(op, StoreOp):
            return [self.states[op.symbol]] if op.symbol in self.states else []
        return [self.layout(value).with_partial(())] if isinstance(op, ReturnOp) else [self.layout(value)]

    def _operands(self, op: RuledOp) -> tuple[Layout, ...]:
        return tuple(map(self.layout, op.tensors))

    def _assign(self, op: Operation, assignment: Assignment) -> None:
        self.assignments[op] = assignment
        self.layouts.update(zip(op.results, assignment.results, strict=True))


def _size(value: SSAValue) -> int:
    return tensor_of(value)._replace(layout=None).bytes


def _is_sum(op: Operation | None) -> bool:
    """Whether an op is linear in several operands together, as add and cat are."""
    return isinstance(op, AtenOp) and any(len(group) > 1 for group in op.rule.linear)


def _gathers(offers: list[Offer], chosen: Assignment) -> bool:
    """Whether some axis of the operands is on a factor that the rule keeps whole."""
    kept = {axis for layout in chosen.operands for axis in layout.split_axes}
    return any(axis not in kept for offer in offers for axis in offer.settled.split_axes)
