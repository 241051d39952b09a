"""The pass that makes every operand fit its op. `copies.py` decides where each reshard stands."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.blocks.stacks import CarryOutOp
from shardir.dialects.builder import erase
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.state import StateOp, StoreOp
from shardir.dialects.dist.types import is_tensor, layout_of
from shardir.dialects.module import functions_of, states_of
from shardir.dialects.optim import GradientOp, gradient_markers
from shardir.dialects.rules.assignment import Assignment, describe
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.resharding import traffic
from shardir.passes.sharding.assignments import fit
from shardir.passes.sharding.casts import is_state_cast
from shardir.passes.sharding.cheapest import improve_op
from shardir.passes.sharding.classes import weight_values
from shardir.passes.sharding.constraints import constraints_as_reshards
from shardir.passes.sharding.copies import ReshardedCopies, scope_of
from shardir.passes.sharding.retyping import compute_in
from shardir.passes.sharding.shared_masks import shares_a_mask, split_shared_masks_alike
from shardir.passes.sharding.views import is_view


@dataclass(frozen=True)
class InsertReshards(ModulePass):
    """Puts a `dist.reshard` wherever an operand's layout is not what its op needs.

    Needs every tensor to have a layout. Chains of reshards are folded. A reduction, or a move to
    another stage, stands right after its value and serves every use. A gather stands right before
    its use and serves one phase only, so that neither a gathered weight nor a gathered sequence
    stays alive from the forward phase to the backward one.

    Where that sends fewer bytes, an op runs in other layouts than its result types say, and its
    results are resharded. Attention ops that make the same dropout mask are split alike, whatever
    that costs. Each `optim.gradient` and `dist.constrain` becomes the reshard to its result's
    layout.
    """

    name = "insert-reshards"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        states = states_of(op)
        for function in functions_of(op).values():
            split_shared_masks_alike(function.body.block)
            _Inserter(function, states).run()


class _Inserter:
    """Visits a function's ops in order, and works out the layouts that each needs."""

    def __init__(self, function: FuncOp, states: Mapping[str, StateOp]) -> None:
        self.block = function.body.block
        self.ops = constraints_as_reshards(list(self.block.ops))
        self.states = states
        self.weights = weight_values(function)
        self.copies = ReshardedCopies()
        self.markers = gradient_markers(self.block)
        self.gradients = {marker.gradient: layout_of(marker.results[0]) for marker in self.markers}
        """The layout that each gradient is reduced to, which the norm then reads too."""

    def run(self) -> None:
        for op in self.ops:
            if isinstance(op, ReshardOp):
                if not self.weights:
                    self._start_from_nearest_copy(op)
                self.copies.adopt(op)
            else:
                self._reshard_operands(op)
        for op in self.markers:
            if isinstance(op, GradientOp):
                erase(op, [op.gradient])  # which now has the layout that the marker asked for
        erase_dead_ops(self.block, only=_may_be_left_over)

    def _reshard_operands(self, op: Operation) -> None:
        positions = [index for index, operand in enumerate(op.operands) if is_tensor(operand)]
        for position, layout in zip(positions, self._needed_layouts(op), strict=False):
            operand = op.operands[position]
            if not self.weights and isinstance(op, AtenOp):
                self._provide_larger_first(operand, layout, op)
            provided = self.copies.provide(operand, layout, op)
            if provided is not operand:
                _refuse_ragged(operand, op)
                op.operands[position] = provided
            if is_view(op):
                self.copies.note_view(op.results[0], operand, layout)

    def _start_from_nearest_copy(self, op: ReshardOp) -> None:
        """Has a written reshard read another copy of its operand, if that sends less."""
        value = op.input
        target = layout_of(op.result)
        self._provide_larger_first(value, target, op)
        copies = sorted(self.copies.layouts_in(value, scope_of(op, value)), key=repr)
        nearest = min(copies, key=lambda copy: traffic(copy, target))
        if traffic(nearest, target) < traffic(layout_of(value), target):
            op.operands[0] = self.copies.provide(value, nearest, op)

    def _provide_larger_first(self, value: SSAValue, layout: Layout, user: Operation) -> None:
        """Makes now a copy that a later op needs anyway, if `layout` is a slice of it.

        A model does without, since that copy would then stay alive for longer.
        """
        if traffic(layout_of(value), layout) and not layout.partial:
            larger = (
                other
                for other in self._paid_for(value, user)
                if other != layout and other.contains(layout)
            )
            if found := min(
                larger, key=lambda other: (other.largest_shard, repr(other)), default=None
            ):
                self.copies.provide(value, found, user)

    def _needed_layouts(self, op: Operation) -> tuple[Layout, ...]:
        """Returns a layout for each tensor operand, or none if the op takes them as they are."""
        if isinstance(op, StoreOp):
            return (layout_of(self.states[op.symbol].type),)
        if isinstance(op, YieldOp):
            return tuple(layout_of(value).with_partial(()) for value in op.operands)
        if isinstance(op, CarryOutOp):
            return (layout_of(op.carry_in.result),)
        if isinstance(op, ExchangeOp):
            return op.operand_layouts()
        if not isinstance(op, RuledOp):
            return ()
        assignment = self._fit(op)
        if isinstance(op, AtenOp) and _might_send_less(op, assignment):
            assignment = self._cheapest(op, assignment)
            for result, layout in zip(op.results, assignment.results, strict=True):
                self._compute_in(result, layout)
        return assignment.operands

    def _fit(self, op: RuledOp) -> Assignment:
        """Returns the way to run an op that gives its result types."""
        tensors = op.tensors
        operands = tuple(map(layout_of, tensors))
        results = tuple(map(layout_of, op.results))
        if phase_of(op) == Phase.UPDATE:  # which reads each gradient once it has been reduced
            operands = tuple(map(self.gradients.get, tensors, operands))
        are_weights = tuple(value in self.weights for value in tensors)
        assignment = fit(op.rule, operands, results, are_weights)
        if assignment is None:
            message = f"{op.name} cannot give results {describe(results)}; run propagate first"
            raise error_at(op, message)
        return assignment

    def _cheapest(self, op: AtenOp, fitted: Assignment) -> Assignment:
        """Returns the assignment that sends least, counting the reshards of the results."""
        copies = [self._paid_for(value, op) for value in op.tensors]
        targets = [_destination(result) for result in op.results]
        return improve_op(op, fitted, copies, targets, in_model=bool(self.weights))

    def _paid_for(self, value: SSAValue, user: Operation) -> frozenset[Layout]:
        """Returns the layouts of `value` that `user` can share, as other ops need them."""
        scope = scope_of(user, value)
        layouts = self.copies.layouts_in(value, scope)
        for other in {use.operation for use in value.uses} - {user}:
            can_share = layout_of(value).partial or scope_of(other, value) == scope
            if can_share and isinstance(other, ReshardOp):
                layouts.add(layout_of(other.results[0]))
            elif can_share and isinstance(other, RuledOp):
                needs = zip(other.tensors, self._fit(other).operands, strict=True)
                layouts.update(layout for operand, layout in needs if operand is value)
        return frozenset(layouts)

    def _compute_in(self, result: SSAValue, layout: Layout) -> None:
        """Retypes a result, and hands what is known of it to the reshard that its users read."""
        if layout_of(result) == layout:
            return
        restored = compute_in(result, layout)
        if result in self.gradients:
            self.gradients[restored] = self.gradients.pop(result)
        if result in self.weights:
            self.weights.add(restored)


def _might_send_less(op: AtenOp, assignment: Assignment) -> bool:
    """Returns whether an op's operands must travel, and it is free to run in other layouts."""
    if shares_a_mask(op) or any(map(is_ragged, op.operands)):
        return False
    return any(map(traffic, map(layout_of, op.tensors), assignment.operands))


def _may_be_left_over(op: Operation) -> bool:
    """Returns whether the op is of a kind that this pass bypasses or repeats."""
    return isinstance(op, ReshardOp) or is_view(op) or is_state_cast(op)


def _refuse_ragged(value: SSAValue, user: Operation) -> None:
    if is_ragged(value):
        raise error_at(
            user,
            f"{user.name} needs rows that are sorted by expert in another layout; "
            "keep the experts on one stage",
        )


def _destination(value: SSAValue) -> Layout:
    """Returns the layout that a result must end in: that of its only reshard, or else its own."""
    user = value.get_user_of_unique_use()
    return layout_of(user.results[0] if isinstance(user, ReshardOp) else value)
