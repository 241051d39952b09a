from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import ORIGIN, Phase, error_at, origin_of, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.state import StateOp, StoreOp
from shardir.dialects.dist.transitions import are_apart
from shardir.dialects.dist.types import is_tensor, layout_of, set_type, with_layout
from shardir.dialects.module import functions_of, states_of
from shardir.dialects.optim import GradientOp, gradient_markers
from shardir.dialects.rules.assignment import Assignment, describe
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.resharding import traffic
from shardir.passes.sharding.casts import is_state_cast, load_behind
from shardir.passes.sharding.cheapest import improve_op
from shardir.passes.sharding.choice import fit
from shardir.passes.sharding.classes import weights_of
from shardir.passes.sharding.shared_masks import shares_a_mask, split_shared_masks_alike
from shardir.passes.sharding.views import is_view


@dataclass(frozen=True)
class InsertReshards(ModulePass):
    """Puts a `dist.reshard` wherever an operand's layout is not what its op needs, and folds chains of them.

    Needs every tensor to have a layout. A reduction, or a move to another stage, stands right after its value
    and serves every use. A gather stands right before its use and serves one phase only, so that neither a
    gathered weight nor a gathered sequence stays alive from the forward phase to the backward one.
    Where that sends fewer bytes, an op runs in other layouts than its result types say, and its results are resharded.
    Attention ops that make the same dropout mask are split alike, whatever that costs.
    Each `optim.gradient` becomes the reshard to its result's layout.
    """

    name = "insert-reshards"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        states = states_of(op)
        for function in functions_of(op).values():
            split_shared_masks_alike(function.body.block)
            _Inserter(function, states).run()


class _Inserter:
    def __init__(self, function: FuncOp, states: Mapping[str, StateOp]) -> None:
        self.block, self.states, self.weights = function.body.block, states, weights_of(function)
        self.gradients = {op.gradient: layout_of(op.results[0]) for op in gradient_markers(self.block)}
        """The layout that each gradient is reduced to, which the norm then reads too."""
        self.copies: defaultdict[tuple[SSAValue, object], dict[Layout, SSAValue]] = defaultdict(dict)
        """The resharded copies of a value, by the scope that may use them; None is every scope."""
        self.gathered_views: dict[SSAValue, SSAValue] = {}
        """Each view of a gathered copy, with the value that it was a view of."""

    def run(self) -> None:
        for op in list(self.block.ops):
            if isinstance(op, ReshardOp):
                self._fold(op)
                continue
            positions = [i for i, operand in enumerate(op.operands) if is_tensor(operand)]
            for position, layout in zip(positions, self._needs(op), strict=False):
                before = op.operands[position]
                if (after := self._provide(before, layout, op)) is not before:
                    _refuse_ragged(before, op)
                    op.operands[position] = after
                if is_view(op) and (before in self.gathered_views or _grows(layout_of(before), layout)):
                    self.gathered_views[op.results[0]] = before
        for op in self.block.ops:
            if isinstance(op, GradientOp):
                erase(op, [op.gradient])  # which now has the layout that the marker asked for
        erase_dead_ops(self.block, only=lambda op: isinstance(op, ReshardOp) or is_view(op) or is_state_cast(op))

    def _needs(self, op: Operation) -> tuple[Layout, ...]:
        if isinstance(op, StoreOp):
            return (layout_of(self.states[op.symbol].type),)
        if isinstance(op, YieldOp):
            return tuple(layout_of(value).with_partial(()) for value in op.operands)
        if isinstance(op, ExchangeOp):
            return op.operand_layouts()
        if not isinstance(op, RuledOp):
            return ()
        found = self._fit(op)
        is_free = not shares_a_mask(op) and not any(map(is_ragged, op.operands))
        if isinstance(op, AtenOp) and is_free and any(map(traffic, map(layout_of, op.tensors), found.operands)):
            found = self._cheapest(op, found)
            for result, layout in zip(op.results, found.results, strict=True):
                self._compute_in(result, layout)
        return found.operands

    def _fit(self, op: RuledOp) -> Assignment:
        """The way to run an op that gives its result types."""
        tensors, results = op.tensors, tuple(map(layout_of, op.results))
        operands = tuple(map(layout_of, tensors))
        if phase_of(op) == Phase.UPDATE:
            operands = tuple(map(self.gradients.get, tensors, operands))
        if (found := fit(op.rule, operands, results, tuple(value in self.weights for value in tensors))) is None:
            raise error_at(op, f"{op.name} cannot give results {describe(results)}; run propagate first")
        return found

    def _cheapest(self, op: AtenOp, fitted: Assignment) -> Assignment:
        """The assignment that sends the least. If it changes the results' layouts, they are resharded afterwards."""
        copies = [self._paid_for(value, op) for value in op.tensors]
        return improve_op(op, fitted, copies, list(map(_destination, op.results)), in_model=bool(self.weights))

    def _paid_for(self, value: SSAValue, user: AtenOp) -> frozenset[Layout]:
        """The layouts that `value` has, or will have for its other users, and that `user` may share."""
        scope = _scope(user, value)
        layouts = {layout_of(value), *self.copies[value, None], *self.copies[value, scope]}
        for other in {use.operation for use in value.uses} - {user}:
            if not layout_of(value).partial and _scope(other, value) != scope:
                continue
            if isinstance(other, ReshardOp):
                layouts.add(layout_of(other.results[0]))
            elif isinstance(other, RuledOp):
                layouts.update(x for v, x in zip(other.tensors, self._fit(other).operands, strict=True) if v is value)
        return frozenset(layouts)

    def _compute_in(self, result: SSAValue, layout: Layout) -> None:
        """Retypes a result, and gives its users a reshard to the layout that they had."""
        if (before := layout_of(result)) == layout:
            return
        uses = list(result.uses)
        set_type(result, with_layout(result, layout))
        restored = Builder.after(result).reshard(result, before)
        for use in uses:
            use.operation.operands[use.index] = restored
        if result in self.gradients:
            self.gradients[restored] = self.gradients.pop(result)
        if result in self.weights:
            self.weights.add(restored)

    def _fold(self, op: ReshardOp) -> None:
        """Merges a reshard with one before it that has no other use, and erases it if it then changes nothing."""
        source, target = op.operands[0], layout_of(op.results[0])
        if isinstance(source.owner, ReshardOp) and (
            source.has_one_use() or layout_of(source.owner.operands[0]) == target
        ):
            for copies in (self.copies[source.owner.operands[0], scope] for scope in (None, _scope(source.owner))):
                copies.pop(layout_of(source), None)
            source = op.operands[0] = source.owner.operands[0]
        copies = self.copies[source, None if layout_of(source).partial else _scope(op, source)]
        if same := source if layout_of(source) == target else copies.get(target):
            erase(op, [same])
        else:
            copies[target] = op.results[0]

    def _provide(self, value: SSAValue, layout: Layout, user: Operation) -> SSAValue:
        """`value` in `layout`, from the nearest copy that `user` may see."""
        scope = _scope(user, value)
        if value in self.gathered_views and _scope(value.owner) != _scope(user):
            self._repeat_view(value, user)
        copies = self.copies[value, scope]
        if layout_of(value) == layout and not copies:
            return value
        seen = {layout_of(value): value} | self.copies[value, None] | copies
        nearest = min(seen, key=lambda source: (source != layout, traffic(source, layout)))
        if nearest == layout:
            return seen[layout]
        source = seen[nearest]
        if are_apart(nearest, layout) or (nearest.partial and not layout.partial):
            lasting = nearest.on(layout.at) if are_apart(nearest, layout) and _grows(nearest, layout) else layout
            source = self.copies[value, None][lasting] = Builder.after(source).reshard(source, lasting)
        if layout_of(source) != layout:
            cast = source.owner
            if isinstance(cast, Operation) and is_state_cast(cast) and _grows(layout_of(source), layout):
                source = _repeat(cast, cast.operands[0], user)  # so that no cast shard stays alive either
            source = copies[layout] = Builder(user).reshard(source, layout)
        return source

    def _repeat_view(self, view: SSAValue, user: Operation) -> None:
        """Gathers and views a value again, so that the copy of an earlier phase need not stay alive for `user`."""
        copies, op = self.copies[view, _scope(user, view)], view.owner
        if layout_of(view) not in copies and isinstance(op, Operation):
            operand = self._provide(self.gathered_views[view], layout_of(op.operands[0]), user)
            copies[layout_of(view)] = _repeat(op, operand, user)


def _repeat(op: Operation, operand: SSAValue, user: Operation) -> SSAValue:
    """Runs a view or a cast again, right before `user` and with its origin."""
    attributes = {name: attr for name, attr in op.attributes.items() if name != ORIGIN}
    repeated = type(op).create(operands=[operand], result_types=op.result_types, attributes=attributes)
    return Builder(user).insert(repeated).results[0]


def _refuse_ragged(value: SSAValue, user: Operation) -> None:
    if is_ragged(value):
        message = f"{user.name} needs rows that are sorted by expert in another layout; keep the experts on one stage"
        raise error_at(user, message)


def _scope(user: object, value: SSAValue | None = None) -> object:
    """The users that may share a gathered copy: those of one phase, and for a state those of one module."""
    if not isinstance(user, Operation):
        return None
    origin = origin_of(user)
    return (origin.phase, origin.module) if value is not None and load_behind(value) else origin.phase


def _destination(value: SSAValue) -> Layout:
    user = value.get_user_of_unique_use()
    return layout_of(user.results[0] if isinstance(user, ReshardOp) else value)


def _grows(source: Layout, target: Layout) -> bool:
    return not source.partial and target.largest_shard > source.largest_shard
