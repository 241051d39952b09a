"""The sweeps that find a layout for each tensor of one function. `inference.py` runs them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.attention_masks import Masks
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.blocks.stacks import CarryInOp, CarryOutOp, CollectOp, LoopEndOp
from shardir.dialects.builder import erase, expand
from shardir.dialects.calls import YieldOp
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist.collectives import crossed_axes
from shardir.dialects.dist.halo import HaloBase, HaloOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.routing import is_ragged
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, open_layout_of, tensor_of
from shardir.dialects.optim import GradientMarker, GradientOp, UpdateOp
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.dead_code import erase_superseded
from shardir.passes.halos.builder import HaloBuilder
from shardir.passes.halos.choice import MAY_PASS_HALOS, bytes_sent_by, discard, halo_form
from shardir.passes.resharding import traffic
from shardir.passes.sharding.assignments import OperandInfo, choose, fit, refine
from shardir.passes.sharding.casts import gradient_casts, passes_terms_on
from shardir.passes.sharding.cheapest import bytes_sent, expansion_sends_less, improve_op
from shardir.passes.sharding.classes import weight_values
from shardir.passes.sharding.constraints import constrained
from shardir.passes.sharding.resplit_after_slice import split_again
from shardir.passes.sharding.retyping import detach_layout, reshard_for_users
from shardir.passes.sharding.shared_reductions import share_reductions
from shardir.passes.sharding.splits import meet, scattered
from shardir.passes.sharding.spreading import Spreading
from shardir.passes.sharding.views import is_relabeling

ReducedLayout = Callable[[SSAValue, Layout], Layout]
"""Gives the layout that a partial value is best reduced to."""

_WRITTEN_RESHARDS = (ConstrainOp.name, ReshardOp.name)


class Sweeps:
    """Finds layouts in three sweeps over a function. It retypes nothing: ask `layout` afterwards.

    1. Backwards, each value that will have to take some layout later notes it as preferred.
    2. Forwards, each op takes the cheapest assignment for its operands.
    3. Backwards, a slice that all users take moves into the op that makes the value, and so on up
       to the arguments and the state.

    `Spreading` then moves what reshards remain to where they send less, and `share_reductions`
    drops those that a later one makes needless.
    """

    def __init__(
        self, function: FuncOp, mesh: Mesh, states: Mapping[str, Layout], reduce_to: ReducedLayout
    ) -> None:
        self.block = function.body.block
        self.mesh = mesh
        self.states = states
        """The layouts of the states that have one."""
        self.reduce_to = reduce_to
        self.weights = weight_values(function)
        inputs = filter(is_tensor, function.args)
        self.is_closed = not self.weights and all(map(_has_written_layout, inputs))
        """Whether every input has a layout, and there is no weight whose uses would decide one."""
        self.layouts: dict[SSAValue, Layout] = {}
        self.assignments: dict[Operation, Assignment] = {}
        self.preferred: dict[SSAValue, Layout] = {}
        self.gradients: dict[SSAValue, Layout] = {}
        """The layout in which each gradient is wanted."""
        self.gradient_casts = gradient_casts(self.block)
        self.copies: defaultdict[SSAValue, frozenset[Layout]] = defaultdict(frozenset)
        """The layouts to which the ops so far reshard each value."""
        self.sliced: set[SSAValue] = set()
        """The values whose slices have been weighed together."""
        self.state_reads: defaultdict[str, set[Layout]] = defaultdict(set)
        """For each state without a layout, those in which the forward phase reads it."""

    def run(self) -> None:
        ops = list(self.block.ops)
        for op in ops:
            if isinstance(op, LoadOp) and op.symbol in self.states:
                self.layouts[op.results[0]] = self.states[op.symbol]
        for argument in self.block.args:
            if written := open_layout_of(argument):
                self.layouts[argument] = written.on_mesh(self.mesh)
        for op in reversed(ops):
            self._note_preferences(op)
        for op in ops:
            self._decide(op)
        for op in reversed(self.block.ops):
            if isinstance(op, LoopEndOp):
                self._slice_carried_values(op)
            self._absorb_slices(op)
        Spreading(self, in_model=bool(self.weights)).improve(self._movable_reshards())
        share_reductions(self)
        for argument in filter(is_tensor, self.block.args):
            if tensor_of(argument).layout is None and (needs := self.needs(argument)):
                written = open_layout_of(argument)
                self.layouts[argument] = written.nearest(meet(needs)) if written else meet(needs)

    def layout(self, value: SSAValue) -> Layout:
        """Returns the layout of `value` so far.

        One that has none counts as replicated, since any split can be sliced from that at no cost.
        """
        if known := self.layouts.get(value):
            return known
        shape, _, written = tensor_of(value)
        return written or Layout.replicated(self.mesh, shape)

    def _movable_reshards(self) -> list[SSAValue]:
        """Returns the values whose reshards may be moved: with state, only the user's own."""
        if not self.weights and self.block.args:
            made = (result for op in self.block.ops for result in op.results)
            return list(filter(is_tensor, (*self.block.args, *made)))
        return [op.operands[0] for op in self.block.ops if op.name in _WRITTEN_RESHARDS]

    # The first sweep

    def _note_preferences(self, op: Operation) -> None:
        """Notes what operands will need later. A gradient and its terms need their parameter's."""
        if isinstance(op, GradientMarker):
            layout = tensor_of(op.results[0]).layout or self._parameter_layout(op)
            self.preferred[op.gradient] = self.gradients[op.gradient] = layout
        elif isinstance(op, ReshardOp) and op.operands[0].has_one_use():
            self.preferred[op.operands[0]] = self.layout(op.results[0])
        elif isinstance(op, AtenOp) and len(op.results) == 1:
            preferred = self.preferred.get(op.results[0])
            if preferred and passes_terms_on(op):
                self._prefer_for_operands(op, preferred)
        elif isinstance(op, ConstrainOp):
            constraint = op.constraint_on(self.mesh)
            if op.input.has_one_use() and not constraint.open:
                self.preferred[op.input] = constraint.base

    def _prefer_for_operands(self, op: AtenOp, preferred: Layout) -> None:
        if assignment := fit(op.rule, self._operand_layouts(op), (preferred,)):
            needs = zip(op.tensors, assignment.operands, strict=True)
            self.preferred |= {value: layout for value, layout in needs if value.has_one_use()}

    def _parameter_layout(self, op: GradientMarker) -> Layout:
        if isinstance(op, UpdateOp):
            return self.layout(op.parameter)
        shape = tensor_of(op.gradient).shape
        return self.states.get(op.symbol) or Layout.replicated(self.mesh, shape)

    # The second sweep

    def _decide(self, op: Operation) -> None:
        """Chooses how an op runs, or replaces it by its expansion where that saves a gather."""
        if self.is_closed and isinstance(op, AtenOp):
            self._detach_costly_layouts(op)
        if not isinstance(op, RuledOp) or all(tensor_of(result).layout for result in op.results):
            return
        if isinstance(op, GradientOp):
            self.layouts[op.result] = self._parameter_layout(op)
            return
        if isinstance(op, CarryInOp | CollectOp):  # a reshard for it would run in every repeat
            self.layouts |= dict.fromkeys(op.results, self.layout(op.operands[0]))
            return
        if op.name == "aten.slice" and not self.weights:
            self._gather_once_for_slices(op.operands[0])
        operands = self._operand_infos(op)
        if isinstance(op, ConstrainOp):
            self.assign(op, constrained(op, operands[0].layout, operands[0].reduced))
            return
        preferred = tuple(map(self.preferred.get, op.results))
        feeds_sum = _is_sum(op.results[0].get_user_of_unique_use())
        chosen = choose(op.rule, self.mesh, operands, preferred, feeds_sum)
        if isinstance(op, AtenOp):
            by_rule = chosen
            should_expand = op.definition.expansion and _gathers(operands, chosen)
            if self.is_closed and all(map(_is_final, op.results)):
                chosen = self._cheapest(op, chosen, preferred)
                should_expand = should_expand and expansion_sends_less(
                    chosen, operands, preferred[0]
                )
            if op.name in MAY_PASS_HALOS and self._pass_halos(op, operands, by_rule, chosen):
                return
            if should_expand and (plainer := expand(op)):
                for emitted in plainer:
                    self._decide(emitted)
                return
        self.assign(op, chosen)
        for value, operand, needed in zip(op.tensors, operands, chosen.operands, strict=True):
            if needed != operand.layout:
                self.copies[value] |= {needed}
        if op.name == "aten.slice":
            split_again(op.results[0], operands[0].layout, chosen.results[0])
        if self.is_closed and chosen.results[0].partial and self._must_move(op, chosen):
            _scatter_if_returned(op.results[0], chosen.results[0])

    def _detach_costly_layouts(self, op: AtenOp) -> None:
        """Frees an op from its written layouts if its operands would have to move to give them."""
        written = [tensor_of(result).layout for result in op.results]
        is_free = not op.is_random and not any(map(is_ragged, (*op.operands, *op.results)))
        if not (written and all(written) and is_free):
            return
        if self._must_move(op, self._assignment_of(op)):
            for result in op.results:
                self.preferred[result] = self.layout(result)
                detach_layout(result)

    def _must_move(self, op: RuledOp, way: Assignment) -> bool:
        return any(map(traffic, self._operand_layouts(op), way.operands))

    def _pass_halos(
        self, op: AtenOp, operands: Sequence[OperandInfo], by_rule: Assignment, best: Assignment
    ) -> bool:
        """Replaces an op that `by_rule` gathers for by halos, unless the `best` way sends less."""
        layouts = [operand.layout for operand in operands]
        if layouts == list(by_rule.operands) or self.weights.issuperset(op.operands):
            return False
        form = halo_form(op, layouts, by_rule, in_model=bool(self.weights))
        if form is None:
            return False
        needs = zip(operands, by_rule.operands, strict=True)
        is_gathered = all(needed in operand.copies for operand, needed in needs)
        if is_gathered and not self.weights and not form.shares_work:
            return False
        if op.arg("transposed") and (without_bias := expand(op)):  # windows would each add it
            for emitted in without_bias:
                self._decide(emitted)
            return True
        b = HaloBuilder(op, form.splits, self._decide_new, self.layout)
        results = form.emit(b)
        targets = [self.preferred.get(result) for result in op.results]
        is_settled = self.weights and form.shares_work
        if not is_settled and bytes_sent_by(b, results, targets) > bytes_sent(
            op, operands, best, targets
        ):
            discard(b.emitted)
            return False
        b.layout_of(results[0])  # which decides the last ops
        for old, new in zip(op.results, results, strict=True):
            new.name_hint = new.name_hint or old.name_hint
            if old in self.gradients:
                self.gradients[new] = self.gradients[old]
        sources = [operand.owner for operand in op.operands]
        erase(op, results)
        erase_superseded(
            [source for source in dict.fromkeys(sources) if isinstance(source, HaloOp)]
        )
        return True

    def _gather_once_for_slices(self, value: SSAValue) -> None:
        """Notes a gathered copy of `value`, if that sends less than a halo for each of its slices."""
        users = (use.operation for use in value.uses)
        slices = [op for op in users if isinstance(op, AtenOp) and op.name == "aten.slice"]
        if len(slices) < 2 or value in self.sliced:
            return
        self.sliced.add(value)
        layout = self.layout(value)
        saved: defaultdict[Layout, int] = defaultdict(int)
        for op in slices:
            targets = (self.preferred.get(op.results[0]) or tensor_of(op.results[0]).layout,)
            way = choose(op.rule, self.mesh, (OperandInfo(layout, layout),), targets, False)
            if form := halo_form(op, [layout], way, in_model=False):
                (gathered,) = way.operands
                b = HaloBuilder(op, form.splits, self._decide_new, self.layout)
                results = form.emit(b)
                targets = (targets[0] or self._as_read(op.results[0], b.layout_of(results[0])),)
                saved[gathered] += bytes_sent_by(b, results, targets)
                saved[gathered] -= bytes_sent(op, [OperandInfo(gathered, gathered)], way, targets)
                discard(b.emitted)
        item_size = ITEM_SIZES[tensor_of(value).dtype]
        self.copies[value] |= {
            copy for copy, sent in saved.items() if traffic(layout, copy) * item_size < sent
        }

    def _as_read(self, value: SSAValue, layout: Layout) -> Layout | None:
        """Returns how a reshape would read `value` if that lay in `layout`, if it is its only user."""
        user = value.get_user_of_unique_use()
        if not isinstance(user, AtenOp) or not is_relabeling(user):
            return None
        way = choose(user.rule, self.mesh, (OperandInfo(layout, layout),), (None,), False)
        return way.operands[0]

    def _decide_new(self, op: Operation) -> None:
        if op.operands and self.weights.issuperset(op.operands):
            self.weights.update(op.results)
        self._decide(op)

    def _cheapest(
        self, op: AtenOp, chosen: Assignment, targets: Sequence[Layout | None]
    ) -> Assignment:
        """Searches all ways to run an op that no other op reads, since all its costs are known."""
        copies = [self.copies[value] | {self.layout(value)} for value in op.tensors]
        return improve_op(op, chosen, copies, targets, in_model=False)

    def _operand_infos(self, op: RuledOp) -> tuple[OperandInfo, ...]:
        infos = [self._operand_info(value, op) for value in op.tensors]
        if isinstance(op, UpdateOp):  # which runs in its parameter's layout, whatever the others'
            replicated = [Layout.replicated(self.mesh, info.layout.shape) for info in infos[1:]]
            infos[1:] = [OperandInfo(layout, layout) for layout in replicated]
        return tuple(infos)

    def _operand_info(self, value: SSAValue, op: RuledOp) -> OperandInfo:
        layout = self.layout(value)
        reduced = self.gradients.get(value)
        if not reduced:
            reduced = self.reduce_to(value, layout) if layout.partial else layout
        is_sum_for_op_alone = layout.partial and layout.reduction == "sum" and value.has_one_use()
        scatters = reduced.dims != layout.dims
        may_stay = bool(is_sum_for_op_alone) and self._may_reduce_after(op, value, scatters)
        copies = self.copies.get(value, frozenset())
        return OperandInfo(layout, reduced, may_stay, value in self.weights, copies)

    def _may_reduce_after(self, op: RuledOp, value: SSAValue, scatters: bool) -> bool:
        """Returns whether the reduction of `value` had better wait until after `op`."""
        # Under autocast, a gradient is accumulated and reduced in its parameter's dtype, as in DDP.
        if op in self.gradient_casts:
            return True
        # A reduce-scatter is not put off, since it leaves the later ops less to compute.
        if scatters and not _is_sum(op) and not is_relabeling(op):
            return False
        terms = len(op.operands) if _is_sum(op) else 1
        return sum(map(_global_bytes, op.results)) <= terms * _global_bytes(value)

    # The third sweep

    def _absorb_slices(self, op: Operation) -> None:
        """Makes an op give its results in the layouts that its users need, where that is free."""
        if isinstance(op, LoadOp) and op.symbol not in self.states:
            self.state_reads[op.symbol] |= self.needs(op.results[0], forward_only=True)
        current = self.assignments.get(op)
        if current is None or not isinstance(op, AtenOp | ConstrainOp):
            return
        needs = tuple(map(self.needs, op.results))
        if all(uses <= {result} for uses, result in zip(needs, current.results, strict=True)):
            return
        # A reshard costs the same before a view as after it. Before it, other views can share it.
        if is_relabeling(op) and len(needs[0]) == 1 and not current.carried:
            hoisted = fit(current.rule, self._operand_layouts(op), tuple(needs[0]))
            if hoisted and not hoisted.carried:
                self.assign(op, hoisted)
                return
        if op.name == "aten.expand" and self._reshards_before_expanding(op, current, needs[0]):
            return
        finer = refine(current, needs)
        if isinstance(op, ConstrainOp) and not op.constraint_on(self.mesh).admits(*finer.results):
            return
        if all(map(self._costs_no_more, op.tensors, current.operands, finer.operands)):
            self.assign(op, finer)

    def _slice_carried_values(self, end: LoopEndOp) -> None:
        """Has a loop carry only the slices that are read after it, if its own ops need no more.

        Each repeat needs what the next one does, so this assumes the slices, and then checks them.
        """
        ops = end.ops_before
        slices = {op: part for op in ops if isinstance(op, CarryOutOp) and (part := self._kept(op))}
        if not slices:
            return
        before = dict(self.layouts), dict(self.assignments)
        for out, part in slices.items():
            self.layouts |= dict.fromkeys([out.carry_in.result, *out.collected], part)
        for op in ops:
            if not isinstance(op, LoadOp):
                self._absorb_slices(op)
        for out, part in slices.items():
            if self.layout(out.value) != part or self.needs(out.carry_in.result) - {part}:
                self.layouts, self.assignments = before

    def _kept(self, out: CarryOutOp) -> Layout | None:
        """Returns the slice of a carried value that all its users after the loop read, if any."""
        needs = {need for value in out.collected for need in self.needs(value)}
        carried = self.layout(out.carry_in.result)
        if len(needs) != 1 or carried.partial or tensor_of(out.carry_in.result).layout:
            return None
        (part,) = needs
        return part if part != carried and carried.contains(part) else None

    def _reshards_before_expanding(
        self, op: RuledOp, current: Assignment, needs: frozenset[Layout]
    ) -> bool:
        """Makes an `expand` give a layout that all its users can slice, if that sends less."""
        source = self.layout(op.operands[0])
        sent_after = sum(traffic(current.results[0], need) for need in needs)
        if not sent_after or current.carried:
            return False
        hoisted = fit(current.rule, (source,), (meet(needs),))
        if hoisted is None or traffic(source, hoisted.operands[0]) >= sent_after:
            return False
        if any(axis.is_microbatch for axis in crossed_axes(source, hoisted.operands[0])):
            return False
        self.assign(op, hoisted)
        return True

    def _costs_no_more(self, value: SSAValue, before: Layout, after: Layout) -> bool:
        """Returns whether an op can read `value` in `after` for no more than in `before`."""
        layout = self.layout(value)
        if before == after or not traffic(layout.with_partial(()), after.with_partial(())):
            return True
        return value.has_one_use() and traffic(layout, after) <= traffic(layout, before)

    def needs(self, value: SSAValue, forward_only: bool = False) -> frozenset[Layout]:
        """Returns the layouts in which the users of `value` read it."""
        users = [use.operation for use in value.uses]
        if forward_only:
            users = [op for op in users if phase_of(op) == Phase.FORWARD]
        return frozenset(need for op in users for need in self.needs_of(op, value))

    def needs_of(self, op: Operation, value: SSAValue) -> list[Layout]:
        if _reads_whole_mask(op, value):
            return [self.layout(value)]
        if isinstance(op, CarryOutOp):
            return [self.layout(op.carry_in.result)]
        if isinstance(op, RuledOp):
            needs = zip(op.tensors, self._assignment_of(op).operands, strict=True)
            return [layout for operand, layout in needs if operand is value]
        if isinstance(op, ReshardOp):
            return [self.layout(op.results[0])]
        if isinstance(op, HaloBase):
            needs = zip(op.operands, op.operand_layouts(), strict=True)
            return [layout for operand, layout in needs if operand is value]
        if isinstance(op, StoreOp):
            return [self.states[op.symbol]] if op.symbol in self.states else []
        if isinstance(op, ReturnOp | YieldOp):
            return [self.layout(value).with_partial(())]
        return [self.layout(value)]

    def _assignment_of(self, op: RuledOp) -> Assignment:
        """Returns what the second sweep chose, or else what the op's written types imply."""
        if chosen := self.assignments.get(op):
            return chosen
        implied = fit(op.rule, self._operand_layouts(op), tuple(map(self.layout, op.results)))
        assert implied, "propagate has made every written result type reachable"
        return implied

    def _operand_layouts(self, op: RuledOp) -> tuple[Layout, ...]:
        return tuple(map(self.layout, op.tensors))

    def assign(self, op: Operation, assignment: Assignment) -> None:
        self.assignments[op] = assignment
        self.layouts.update(zip(op.results, assignment.results, strict=True))


def _global_bytes(value: SSAValue) -> int:
    return tensor_of(value)._replace(layout=None).bytes


def _has_written_layout(value: SSAValue) -> bool:
    return bool(tensor_of(value).layout or open_layout_of(value))


def _is_final(value: SSAValue) -> bool:
    """Returns whether a value is only returned, or only resharded to a written layout."""
    returned = all(isinstance(use.operation, ReturnOp) for use in value.uses)
    return returned or isinstance(value.get_user_of_unique_use(), ReshardOp)


def _scatter_if_returned(value: SSAValue, layout: Layout) -> None:
    """Reduce-scatters a partial value that is only returned, which sends half of an all-reduce."""
    is_returned = isinstance(value.get_user_of_unique_use(), ReturnOp)
    if is_returned and not any(axis.splits_batch or axis.is_microbatch for axis in layout.partial):
        reshard_for_users(value, scattered(layout))


def _reads_whole_mask(op: Operation, value: SSAValue) -> bool:
    """Returns whether Ulysses attention compares `value` in a mask.

    It needs all positions of those numbers, so computing only some gains nothing.
    """
    if not isinstance(op, AtenOp) or op.arg("context_parallel") != "ulysses":
        return False
    return any(value is comparison.by_query for comparison in Masks.of(op).comparisons)


def _is_sum(op: Operation | None) -> bool:
    """Returns whether an op is linear in several operands together, as add and cat are."""
    return isinstance(op, AtenOp) and any(len(group) > 1 for group in op.rule.linear)


def _gathers(operands: Sequence[OperandInfo], chosen: Assignment) -> bool:
    """Returns whether some axis splits an operand, but nothing as the op runs."""
    kept = {axis for layout in chosen.operands for axis in layout.split_axes}
    return any(axis not in kept for operand in operands for axis in operand.reduced.split_axes)
